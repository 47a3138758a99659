"""The one checkpoint writer. It copies the source's bytes and replaces only what changed."""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from tllm.ops.core.checkpoints.files import (
    PATCH_FILE,
    PATCH_VERSION,
    PATCH_WEIGHTS,
    Checkpoint,
    ModelFiles,
    base_reference,
)
from tllm.ops.core.checkpoints.tensor_files import (
    FLOAT_BYTES,
    FLOAT_TYPES,
    StoredTensor,
    build_header,
)
from tllm.ops.core.checkpoints.weight_files import INDEX_FILE
from tllm.ops.core.errors import RunError
from tllm.ops.core.models.loading import stored_weights
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.rounding import round_change
from tllm.ops.core.models.stored_weights import StoredWeights, read_tensor
from tllm.ops.core.storage.lineage import read_json

_CODES = {name: code for code, name in FLOAT_TYPES.items()}
_GENERATION = "generation_config.json"
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class StoredValues(Mapping[str, Tensor]):
    """Some parameters' values by stored name. Each is made when it is read, and is not kept."""

    def __init__(
        self,
        source: Checkpoint | StoredWeights,
        parameters: Iterable[str],
        value: Callable[[str], Tensor],
    ) -> None:
        self._weights = source if isinstance(source, StoredWeights) else stored_weights(source)
        self._value = value
        self._owners: dict[str, list[str]] = {}  # several parameters may share a stored tensor
        for name in parameters:
            for stored in self._weights.names[name]:
                self._owners.setdefault(stored, []).append(name)
        self._latest: dict[str, Tensor] = {}  # one parameter may fill several, as experts do

    def __getitem__(self, stored: str) -> Tensor:
        if stored not in self._latest:
            self._latest = {}
            values = {name: self._value(name).detach().cpu() for name in self._owners[stored]}
            self._latest = self._weights.as_stored(values)
        return self._latest[stored]

    def __contains__(self, stored: object) -> bool:
        return stored in self._owners

    def __iter__(self) -> Iterator[str]:
        return iter(self._owners)

    def __len__(self) -> int:
        return len(self._owners)


def changed_parameters(
    model: Model, source: Checkpoint, exact: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Parameters that differ from the source's: themselves, not copies.

    `exact` gives, by parameter name, float32 values that the model may hold only rounded.
    """
    weights, changed = stored_weights(source), {}
    for name in weights.names:
        if name in exact or source.adapter:
            value = exact[name] if name in exact else model.net.get_parameter(name)
            if not torch.equal(value.cpu(), weights.read(name).to(value.dtype)):
                changed[name] = value
    return changed


def changed_tensors(model: Model, source: Checkpoint, exact: Mapping[str, Tensor]) -> StoredValues:
    """The same, by stored name."""
    changed = changed_parameters(model, source, exact)
    return StoredValues(source, changed, changed.__getitem__)


def round_adapter(model: Model, source: Checkpoint, dtype: str) -> None:
    """Round a merged adapter as it will be saved, so that what follows builds on that."""
    weights = stored_weights(source)
    for name in weights.names if source.adapter else ():
        kind = getattr(torch, weights.dtype(name) if dtype == "auto" else dtype)
        weight, old = model.net.get_parameter(name), weights.read(name)
        if not weight.cpu().equal(old.to(weight.dtype)):
            weight.data.copy_(round_change(old.float(), weight.detach().cpu().float(), kind))


def save_checkpoint(
    source: ModelFiles,
    changed: Mapping[str, Tensor],
    folder: Path,
    dtype: str = "auto",
    *,
    unrounded: Mapping[str, Tensor] = _NOTHING,
    config: Mapping[str, Any] = _NOTHING,
    renumbered: Mapping[str, StoredTensor] = _NOTHING,
) -> None:
    """Write a full model, one tensor at a time, in the source's layout.

    `unrounded` tensors are stored in float32, and may be new. `config` overrides the source's.
    `renumbered` lists all the tensors of an output with other layers, each as one of the source's.
    """
    code, old = _CODES.get(dtype), renumbered or source.tensors
    homes = {source.tensors[name]: stored.file for name, stored in source.base_tensors.items()}
    files = {name: homes[stored] for name, stored in old.items()}
    files = files | dict.fromkeys(sorted(unrounded.keys() - files.keys()), max(files.values()))
    new = {name: _recast(stored, code) for name, stored in old.items()} | {
        name: StoredTensor(files[name], "F32", tuple(value.shape), 0, 4 * value.numel())
        for name, value in unrounded.items()
    }
    same_layout = all(name in old and old[name].dtype == t.dtype for name, t in new.items())
    same_layout &= not renumbered
    headers: dict[Path, bytes | None] = {}
    for name, file in files.items():
        if folder / file.name not in headers:
            with file.open("rb") as original:
                header = original.read(source.base_tensors[name].start) if same_layout else None
            headers[folder / file.name] = header
    wanted = {name: replace(new[name], file=folder / file.name) for name, file in files.items()}
    _write(headers, wanted, old, [unrounded, changed])
    index = source.base_folder / INDEX_FILE
    _copy(source.companions() | source.evidence(), folder)
    if index.exists() and same_layout:
        _copy({INDEX_FILE: index}, folder)
    elif index.exists():
        places = {name: file.name for name, file in files.items()}
        size = {"total_size": sum(stored.size for stored in new.values())}
        _write_json(
            folder / INDEX_FILE, read_json(index) | {"metadata": size, "weight_map": places}
        )
    stated: dict[str, Any] = {
        key: dtype for key in ("dtype", "torch_dtype") if code and key in source.config
    }
    if code and not stated and not same_layout:
        stated = {"dtype": dtype}
    if (content := {**source.config, **stated, **config}) != source.config:
        _write_json(folder / "config.json", content)


def save_patch(source: Checkpoint, changed: Mapping[str, Tensor], folder: Path) -> None:
    """Write only the tensors that differ from the full model beneath."""
    tensors = {n: t for n, t in source.tensors.items() if n in changed or n in source.patched}
    wanted = {name: replace(t, file=folder / PATCH_WEIGHTS) for name, t in tensors.items()}
    _write({folder / PATCH_WEIGHTS: None}, wanted, tensors, [changed])
    base = base_reference(source)
    description = {"format_version": PATCH_VERSION, "base": base, "base_weights": source.base_hash}
    _write_json(folder / PATCH_FILE, description)
    _copy(source.evidence(), folder)


def save_adapter(
    source: Checkpoint, tensors: Mapping[str, Tensor], settings: Mapping[str, Any], folder: Path
) -> None:
    """Write a standard PEFT adapter for `source`, which is a full model."""
    name, _, revision = base_reference(source).partition("@")
    # PEFT keeps the targets as a set, which would be written in a different order each time.
    stated = {
        "base_model_name_or_path": name or None,
        "revision": revision or None,
        "target_modules": sorted(settings["target_modules"]),
        "inference_mode": True,
    }
    _write_json(folder / "adapter_config.json", {**settings, **stated})
    content = save({name: t.cpu().contiguous() for name, t in tensors.items()}, {"format": "pt"})
    (folder / "adapter_model.safetensors").write_bytes(content)
    _copy(source.evidence(), folder)


def declare_ends(source: ModelFiles, taught: Sequence[int], folder: Path) -> bool:
    """Make stock generation stop at the tokens that end what was taught. Says if it would not."""
    file = source.base_folder / _GENERATION
    stated = read_json(file) if file.exists() else source.config
    ends = stated.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if not (missing := [token for token in dict.fromkeys(taught) if token not in ends]):
        return False
    if not file.exists():
        stated = {key: stated[key] for key in ("bos_token_id", "pad_token_id") if key in stated}
    # Or else transformers would take it for stale, and fall back on config.json.
    own = {key: value for key, value in stated.items() if key != "_from_model_config"}
    _write_json(folder / _GENERATION, own | {"eos_token_id": [*ends, *missing]})
    return True


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """One safetensors file of a bundle."""
    if odd := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise RunError(f"{odd[0]} is not finite, so nothing was saved.")
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    path.write_bytes(save(plain, {"format": "pt"}))


def saved_size(source: ModelFiles, dtype: str) -> int:
    """Bytes of weights in a full output."""
    return sum(_recast(stored, _CODES.get(dtype)).size for stored in source.tensors.values())


def _recast(stored: StoredTensor, code: str | None) -> StoredTensor:
    # Single numbers are constants such as GPT-2's mask value, which float16 cannot hold.
    if not (code and stored.dtype in FLOAT_TYPES and stored.shape):
        return stored
    return replace(stored, dtype=code, size=FLOAT_BYTES[code] * math.prod(stored.shape))


def _write(
    files: Mapping[Path, bytes | None],
    wanted: Mapping[str, StoredTensor],
    old: Mapping[str, StoredTensor],
    changes: Sequence[Mapping[str, Tensor]],
) -> None:
    """`files` have a header or get one. `wanted` gives each tensor's file, type and shape.

    Changes are taken once each and in their own order, so that none has to wait in memory.
    """
    waiting: dict[str, int] = {}  # where each unwritten tensor starts
    for path, header in files.items():
        own = {name: stored for name, stored in wanted.items() if stored.file == path}
        header = header or build_header((n, t.dtype, t.shape, t.size) for n, t in own.items())
        with path.open("xb") as file:
            file.write(header)
        starts = accumulate((stored.size for stored in own.values()), initial=len(header))
        waiting |= dict(zip(own, starts, strict=False))

    def put(name: str, pieces: Iterable[bytes | memoryview]) -> None:
        with wanted[name].file.open("r+b") as file:
            file.seek(waiting.pop(name))
            file.writelines(pieces)

    for changed in changes:
        for name in [name for name in changed if name in waiting]:
            put(name, [_encode(name, changed[name], wanted[name])])
    for name in list(waiting):
        if wanted[name].dtype == old[name].dtype:
            put(name, old[name].chunks())
        else:
            put(name, [_encode(name, read_tensor(old[name]), wanted[name])])


def _encode(name: str, value: Tensor, stored: StoredTensor) -> memoryview:
    dtype = FLOAT_TYPES[stored.dtype]
    value = value.detach().to("cpu", getattr(torch, dtype)).contiguous()
    if value.numel() and not torch.stack(value.aminmax()).isfinite().all():
        raise RunError(f"{name} is not finite in {dtype}, so nothing was saved.")
    return value.view(-1).view(torch.uint8).numpy().data


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
