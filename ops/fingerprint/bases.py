"""The model that an owner's was tuned from. Others may have it too. No torch here."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tllm.ops.core.checkpoints.files import (
    PATCH_FILE,
    ModelFiles,
    find_model,
    is_gguf,
    open_checkpoint,
    open_model_files,
)
from tllm.ops.core.checkpoints.gguf_files import open_to_read
from tllm.ops.core.checkpoints.shelf import Shelf
from tllm.ops.core.errors import InputError, TllmError
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Place
from tllm.ops.core.storage import hub
from tllm.ops.core.storage.lineage import FILE_NAME, Lineage, Step, read_lineage
from tllm.ops.fingerprint.key import ACCESSES, FingerprintKey


@dataclass(frozen=True)
class Base:
    name: str
    local: ModelFiles | None  # None if it is not on this machine

    @cached_property
    def files(self) -> ModelFiles | None:
        """Downloaded when first wanted, if it has a hub name."""
        if self.local or not hub.is_hub_name(self.name):
            return self.local
        try:
            return open_weights(self.name)
        except TllmError as error:
            warn(f"The base that your model card names is not available. {error}")
            return None


def is_overlay(folder: Path) -> bool:
    return any((folder / name).exists() for name in (PATCH_FILE, "adapter_config.json"))


def open_weights(reference: Place, base: str | None = None) -> ModelFiles:
    """A model of any architecture, with or without a tokenizer. Only an overlay uses `base`."""
    if is_gguf(reference):
        return open_to_read(reference)
    if is_overlay(find_model(reference)):
        return open_checkpoint(reference, base, encoders=True)
    return open_model_files(reference)


def _named(files: ModelFiles) -> Base:
    on_hub = re.search(r"models--(.+)/snapshots/\w+$", files.folder.as_posix())
    return Base(on_hub[1].replace("--", "/") if on_hub else str(files.folder), files)


def _changes(lineage: Lineage) -> list[Step]:
    return [step for step in lineage.steps if step.weights_before != step.weights_after]


def _from_lineage(mine: ModelFiles, known: Sequence[ModelFiles]) -> Base | None:
    """The latest ancestor at hand. An earlier one would credit the owner with others' steps."""
    changes = _changes(mine.lineage)
    shelf = Shelf(mine, [files.base_folder for files in known])
    for step in reversed(changes):
        if (found := shelf.find(step.weights_before)) and found is not mine:
            return _named(found)
    return (
        Base(f"the model that `tllm {changes[0].command}` started from", None) if changes else None
    )


def _from_card(mine: ModelFiles) -> Base | None:
    """Trainers and the hub note a base in the model card."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    named = None
    with suppress(OSError, ValueError, YAMLError):
        named = (metadata_load(mine.folder / "README.md") or {}).get("base_model")
    if not (name := str(named[0] if isinstance(named, list) and named else named or "")):
        return None
    with suppress(InputError):
        if Path(name).is_dir():
            return Base(name, open_weights(name))
    return Base(name, None)


def with_known_base(key: FingerprintKey, *beside: Path) -> FingerprintKey:
    """A key of version 1 noted no base. A lineage beside one of these places may show one."""
    files = (file for place in beside for file in place.parent.glob(f"*/{FILE_NAME}"))
    for file in files if key.unlike is None else ():
        with suppress(InputError, OSError):  # a neighbour's faults are not ours
            if key.weights in {step.weights_after for step in _changes(read_lineage(file.parent))}:
                unknown = {"base": "another model", "calibration": dict.fromkeys(ACCESSES, ())}
                return key.model_copy(update=unknown)
    return key


def find_base(
    mine: ModelFiles, given: str | None, known: Sequence[ModelFiles], *, from_scratch: bool
) -> Base | None:
    """From --base, or else an overlay's base, the lineage or the model card. It may be `known`."""
    if from_scratch:
        if given is not None and not is_overlay(mine.folder):
            raise InputError("--from-scratch says that there is no base to allow for. Drop --base.")
        return None
    if given is not None:
        return Base(given, open_weights(given))
    if is_overlay(mine.folder):
        return _named(open_model_files(mine.base_folder))
    return _from_lineage(mine, known) or _from_card(mine)
