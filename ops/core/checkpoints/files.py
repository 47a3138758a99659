"""Find a checkpoint and check it from its headers alone. No torch here."""

import hashlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tllm.ops.core.checkpoints.architectures import Architecture, UnknownArchitectureError
from tllm.ops.core.checkpoints.tensor_files import (
    FLOAT_TYPES,
    StoredTensor,
    content_hash,
    read_header,
)
from tllm.ops.core.checkpoints.weight_files import INDEX_FILE, read_tensors, refuse_pickles
from tllm.ops.core.errors import InputError
from tllm.ops.core.storage import hub
from tllm.ops.core.storage.lineage import (
    EVIDENCE_FOLDER,
    FILE_NAME,
    Lineage,
    check_version,
    read_json,
    read_lineage,
)
from tllm.ops.core.storage.places import likely_places, remember_place, remembered_place

PATCH_FILE = "tllm-patch.json"
PATCH_WEIGHTS = "patch.safetensors"
PATCH_VERSION = 1
BUNDLES = {
    "tllm-experts.json": "`tllm align experts export` makes one from it",
    "tllm-modalities.json": "It is for `tllm align modalities embed` and `retrieve`",
    "tllm-attributes.json": "It is for `tllm align attributes predict`",
}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.*", "s*.model")
_MOST_BASES = 8


@dataclass(frozen=True)
class ModelFiles:
    """A full model of any architecture, perhaps with a patch or an adapter laid over it."""

    folder: Path  # what the user named
    base_folder: Path  # the full model beneath; the same unless this is a patch or an adapter
    base_name: str | None  # its hub name and revision, if it came from the hub
    config: dict[str, Any]
    base_tensors: dict[str, StoredTensor]
    lineage: Lineage
    lineage_folder: Path
    patched: dict[str, StoredTensor] = field(default_factory=dict)
    adapter: Path | None = None

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self.base_tensors | self.patched

    @property
    def kind(self) -> str:
        if self.folder == self.base_folder:
            return "full"
        return "adapter" if self.adapter else "patch"

    @property
    def dtype(self) -> str:
        """The type of most of the stored numbers. Configs often state another."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            sizes[FLOAT_TYPES.get(tensor.dtype, tensor.dtype)] += tensor.size
        return sizes.most_common(1)[0][0]

    @property
    def parameters(self) -> int:
        """Stored numbers, apart from the attention masks that old checkpoints keep."""
        shapes = ((name, t.shape) for name, t in self.tensors.items() if t.shape)
        return sum(math.prod(s) for name, s in shapes if len(s) < 4 or not name.endswith("bias"))

    @cached_property
    def base_hash(self) -> str:
        return content_hash(self.base_tensors)

    @cached_property
    def weights_hash(self) -> str:
        digest = content_hash(self.tensors) if self.patched else self.base_hash
        if self.adapter is None:
            return digest
        digest += content_hash(read_header(self.adapter / "adapter_model.safetensors"))
        settings = (self.adapter / "adapter_config.json").read_bytes()
        return hashlib.sha256(digest.encode() + settings).hexdigest()

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and _has_tokenizer(self.adapter) else self.base_folder

    def companions(self) -> dict[str, Path]:
        """Config, tokenizer and licence files, by relative name."""
        found = {
            path.relative_to(folder).as_posix(): path
            for folder in (self.base_folder, self.tokenizer_folder)
            for pattern in hub.COMPANION_FILES
            for path in sorted(folder.glob(pattern))
            if path.is_file()
        }
        return found | {"config.json": self.base_folder / "config.json"}

    def evidence(self) -> dict[str, Path]:
        """The files that earlier steps left for their claims, by relative name."""
        root = self.lineage_folder
        # Links are how the hub cache stores files. Elsewhere a stranger's link could point at
        # a private file, which would then be copied into a checkpoint that gets published.
        cached = root.parent.name == "snapshots"
        allowed = (root.parent.parent if cached else root).resolve()
        return {
            path.relative_to(root).as_posix(): path
            for path in sorted((root / EVIDENCE_FOLDER).rglob("*"))
            if path.is_file() and path.resolve().is_relative_to(allowed)
        }


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ModelFiles):
    """A language model. Its structure is read when first wanted, since that needs torch."""

    encoders: bool = True  # whether an encoder will do

    @cached_property
    def architecture(self) -> Architecture:
        where = self.base_name or str(self.base_folder)
        return _read_architecture(self.base_folder / "config.json", where, self.encoders)


def _read_architecture(config: Path, where: str, encoders: bool) -> Architecture:
    from tllm.ops.core.checkpoints.structure import build_skeleton, read_architecture

    shape = read_architecture(build_skeleton(config, where), where)
    if shape.is_encoder and not encoders:
        raise UnknownArchitectureError(
            f"{where}: this {shape.model_type} model is an encoder, which continues no text."
        )
    return shape


F = TypeVar("F", bound=ModelFiles)


def open_checkpoint(
    reference: str | os.PathLike[str], base: str | None = None, *, encoders: bool = False
) -> Checkpoint:
    """Resolve a folder or hub name. `base` overrides the base that a patch or adapter names."""
    checkpoint = replace(_open(os.fspath(reference), base, 0), encoders=encoders)
    if base is not None and checkpoint.kind == "full":
        raise InputError(f"--base is for a patch or an adapter, but {reference} is a full model.")
    return checkpoint


def as_checkpoint(files: ModelFiles) -> Checkpoint:
    """Refuses what is not a language model."""
    return files if isinstance(files, Checkpoint) else open_checkpoint(files.folder, encoders=True)


def find_model(reference: str | os.PathLike[str]) -> Path:
    """The folder of a model of any architecture, downloaded if need be."""
    if folder := local_folder(name := os.fspath(reference)):
        return folder
    if cached := hub.cached_model(name):
        with suppress(InputError):  # an earlier download may have been partial
            read_tensors(cached)
            return cached
    return hub.download_model(name, lambda *_: None)


def with_lineage(files: F, place: str | os.PathLike[str] | None) -> F:
    """--lineage: the steps and claims of another folder, for a model that another tool made."""
    if place is None:
        return files
    path = Path(place).expanduser()
    folder = path.resolve().parent if path.name == FILE_NAME else find_model(place)
    if not (found := read_lineage(folder)).steps:
        raise InputError(f"--lineage {place} has no {FILE_NAME}. Give a folder that tllm wrote.")
    return replace(files, lineage=found, lineage_folder=folder)


def open_model_files(reference: str | os.PathLike[str]) -> ModelFiles:
    """A full model that need not be a language model, such as a vision model."""
    folder = find_model(reference)
    _check_plain(folder)
    hub_name = None if local_folder(name := os.fspath(reference)) else name
    config = _plain_config(folder / "config.json", name)
    tensors, lineage = read_tensors(folder), read_lineage(folder)
    return ModelFiles(folder, folder, _pinned(hub_name, folder), config, tensors, lineage, folder)


def _pinned(hub_name: str | None, folder: Path) -> str | None:
    return hub_name and f"{hub_name.partition('@')[0]}@{folder.name}"


def _check_plain(folder: Path) -> None:
    for file, user in BUNDLES.items():
        if (folder / file).exists():
            raise InputError(f"{folder} is a bundle, not a plain checkpoint. {user}.")
    if not (folder / "config.json").exists():
        file = min((path.name for path in folder.glob("*.gguf")), default="")
        remedy = f" For a GGUF file, give its own path, as in {folder / file}." * bool(file)
        raise InputError(f"{folder}: no config.json, so this is not a model folder.{remedy}")


def is_gguf(reference: str | os.PathLike[str]) -> bool:
    """By its name or its first bytes, since Ollama stores such files with no suffix."""
    path = Path(reference).expanduser()
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix == ".gguf" or file.read(4) == b"GGUF"
    return False


def local_folder(reference: str) -> Path | None:
    """None for a hub name."""
    path = Path(reference).expanduser()
    if not reference.strip():
        raise InputError("The model's name is empty. Give a folder or a hub name.")
    if path.is_dir():
        return path.resolve()
    if is_gguf(reference):
        raise InputError(
            f"{reference} is a GGUF file, which only audit, eval, generate and chat read, as "
            "--model. Give the folder that it was converted from, and convert the result again."
        )
    if path.suffix == ".gguf" and not path.exists():
        raise InputError(f"{reference}: no such file. Check the path, or download it first.")
    if path.exists():
        raise InputError(f"{reference} is a file. Give the folder that holds config.json.")
    if not hub.is_hub_name(reference):
        raise InputError(f"{reference}: no such folder. Check the path.")
    return None


def _open(reference: str, base: str | None, depth: int) -> Checkpoint:
    if depth > _MOST_BASES:
        raise InputError(
            f"{reference}: its bases lead in a circle. Name the full model with --base."
        )
    if folder := local_folder(reference):
        return _open_folder(folder, None, base, depth)
    if cached := hub.cached_model(reference):
        with suppress(InputError):  # an earlier download may have been partial
            return _open_folder(cached, reference, base, depth)
    return _open_folder(hub.download_model(reference, _check_config), reference, base, depth)


def _open_folder(folder: Path, hub_name: str | None, base: str | None, depth: int) -> Checkpoint:
    if (folder / PATCH_FILE).exists():
        return _open_patch(folder, base, depth)
    if (folder / "adapter_config.json").exists():
        return _open_adapter(folder, base, depth)
    _check_plain(folder)
    config = _plain_config(folder / "config.json", hub_name or str(folder))
    tensors = read_tensors(folder)
    if not _has_tokenizer(folder):
        raise InputError(f"{folder}: no tokenizer files. Copy tokenizer.json beside the weights.")
    name, lineage = _pinned(hub_name, folder), read_lineage(folder)
    return Checkpoint(folder, folder, name, config, tensors, lineage, folder)


def _plain_config(path: Path, where: str) -> dict[str, Any]:
    config = read_json(path)
    if config.get("quantization_config"):
        raise InputError(
            f"{where}: quantised (quantization_config). Use the unquantised model. To train in "
            "as little memory, add --base-dtype nf4 --adapter; PEFT loads that adapter on either."
        )
    if named := re.search(r'"\w*_implementation": [^,]*?"[^",]*/[^"]*"', json.dumps(config)):
        raise InputError(f"{where}: its config would run code from the hub. Remove {named[0]}.")
    return config


def _check_config(path: Path, where: str) -> None:
    """Before the weights are downloaded."""
    _plain_config(path, where)
    _read_architecture(path, where, encoders=True)


def _has_tokenizer(folder: Path) -> bool:
    return any(path.is_file() for name in _TOKENIZER_FILES for path in folder.glob(name))


def _open_base(folder: Path, named: object, base: str | None, depth: int) -> Checkpoint:
    if base is None:
        if not isinstance(named, str) or not named:
            raise InputError(f"{folder} does not name its base model. Give it with --base.")
        base = str(folder / named) if (folder / named).is_dir() else named
    try:
        beneath = _open(base, None, depth + 1)
    except InputError as error:
        if depth:
            raise
        raise InputError(f"The base of {folder}: {error} If it has moved, use --base.") from error
    if beneath.adapter:
        raise InputError(f"The base of {folder} is an adapter. Name a full model with --base.")
    return beneath


def _with_own_lineage(beneath: Checkpoint, folder: Path) -> Checkpoint:
    lineage = read_lineage(folder)
    return replace(beneath, lineage=lineage, lineage_folder=folder) if lineage.steps else beneath


def base_reference(source: ModelFiles) -> str:
    """How an output names the full model beneath it: by its hub name, and never by a path."""
    if not source.base_name:
        remember_place(source.base_hash, source.base_folder)
    return source.base_name or ""


def find_by_weights(user: Path, weights: object, opener: Callable[[Path], F], flag: str) -> F:
    """The local model that `user` was made for."""
    for folder in likely_places(weights, user):
        with suppress(InputError, OSError):
            if (found := opener(folder)).weights_hash == weights:
                return found
    was = remembered_place(weights)
    cause = f"other weights than {was} holds now" if was else "a model that is not beside it"
    raise InputError(f"{user} was made for {cause}. Name the model that it came from with {flag}.")


def _open_full(folder: Path) -> Checkpoint:
    if (folder / PATCH_FILE).exists() or (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} is not a full model.")
    return _open_folder(folder, None, None, 0)


def open_named_base(
    folder: Path, named: object, weights: object, base: str | None, depth: int = 0
) -> Checkpoint:
    """The model that a patch or a bundle names, if it has the weights that it names too."""
    if not named and base is None:
        return find_by_weights(folder, weights, _open_full, "--base")
    beneath = _open_base(folder, named, base, depth)
    if beneath.base_hash != weights:
        raise InputError(
            f"{folder} was made for other weights than {beneath.folder}. "
            "Name the model that it came from with --base."
        )
    return beneath


def open_named_files(
    folder: Path, named: str, weights: str, moved: str | None, flag: str
) -> ModelFiles:
    """As `open_named_base`, for any architecture. `moved` is what the user gave for `flag`."""
    if not named and not moved:
        return find_by_weights(folder.resolve(), weights, open_model_files, flag)
    try:
        files = open_model_files(moved or (folder / named if (folder / named).is_dir() else named))
    except InputError as error:
        raise InputError(f"The model of {folder}: {error} If it has moved, use {flag}.") from error
    if files.weights_hash != weights:
        raise InputError(
            f"{folder} was made for other weights than {files.folder}. Name its own with {flag}."
        )
    return files


def _open_adapter(folder: Path, base: str | None, depth: int) -> Checkpoint:
    if (folder / "model.safetensors").exists() or (folder / INDEX_FILE).exists():
        raise InputError(
            f"{folder}: both full weights and adapter_config.json, so it is unclear which model "
            "is meant. Move the adapter's files to a folder of their own."
        )
    if not (folder / "adapter_model.safetensors").exists():
        refuse_pickles(folder)
    read_header(folder / "adapter_model.safetensors")
    settings = read_json(folder / "adapter_config.json")
    named, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if revision and isinstance(named, str) and not Path(named).exists():
        named = f"{named}@{revision}"
    if steps := read_lineage(folder).steps:  # PEFT's own files do not say which weights it is for
        beneath = open_named_base(folder, named, steps[-1].weights_before, base, depth)
    else:
        beneath = _open_base(folder, named, base, depth)
    return replace(_with_own_lineage(beneath, folder), folder=folder, adapter=folder)


def _open_patch(folder: Path, base: str | None, depth: int) -> Checkpoint:
    description = read_json(folder / PATCH_FILE)
    check_version(description, folder / PATCH_FILE, PATCH_VERSION)
    patched = read_header(folder / PATCH_WEIGHTS)
    beneath = open_named_base(
        folder, description.get("base"), description.get("base_weights"), base, depth
    )
    beneath = _with_own_lineage(beneath, folder)
    for name, tensor in patched.items():
        original = beneath.base_tensors.get(name)
        if original is None or (original.shape, original.dtype) != (tensor.shape, tensor.dtype):
            raise InputError(f"{folder / PATCH_WEIGHTS}: {name} does not fit the base model.")
    return replace(beneath, folder=folder, patched=patched)
