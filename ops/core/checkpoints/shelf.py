"""Finding the checkpoints that a lineage names by their weights. No torch here."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tllm.ops.core.checkpoints.architectures import UnknownArchitectureError
from tllm.ops.core.checkpoints.files import ModelFiles, open_model_files
from tllm.ops.core.checkpoints.gguf_files import open_to_read
from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.hub import cached_models
from tllm.ops.core.storage.lineage import FILE_NAME, read_json, read_lineage
from tllm.ops.core.storage.places import remembered_place

_KEPT_SIZES = ("vocab_size", "hidden_size", "n_embd")  # no step changes them


def open_any(reference: Place, base: str | None = None) -> ModelFiles:
    """A language model with any patch or adapter, a GGUF file, or a full model of another kind."""
    try:
        checkpoint = open_to_read(reference, base, encoders=True)
        _ = checkpoint.architecture  # which refuses other kinds
        return checkpoint
    except UnknownArchitectureError:
        if base is not None:
            raise
        return open_model_files(reference)


class Shelf:
    """Checkpoints in some folders, found by their weights. A lineage names no paths."""

    def __init__(self, present: ModelFiles, named: Sequence[Path]) -> None:
        beside = [present.lineage_folder.parent, present.folder.parent]
        self._present, self._named = present, named
        self._folders = list(dict.fromkeys([*named, *beside]))

    def _candidates(self, weights: str) -> Iterator[Path]:
        """Hashing takes time, so a folder must say that it has them, or be named by the user."""
        for folder in self._folders:
            for file in [*folder.glob(FILE_NAME), *sorted(folder.glob(f"*/{FILE_NAME}"))]:
                with suppress(InputError, OSError):  # a neighbour's faults are not this run's
                    if any(
                        s.weights_after == weights for s in read_lineage(file.parent).steps[-1:]
                    ):
                        yield file.parent
        yield from (folder for folder in self._named if not (folder / FILE_NAME).exists())
        if any(step.weights_before == weights for step in self._present.lineage.steps[:1]):
            yield from self._originals(weights)

    def _originals(self, weights: str) -> Iterator[Path]:
        """Where the model before the first step may be. Nothing is downloaded."""
        present = self._present
        if present.kind in {"patch", "adapter"}:
            yield present.base_folder
        if remembered := remembered_place(weights):
            yield remembered
        for folder in cached_models():
            with suppress(InputError):
                config = read_json(folder / "config.json")
                if all(config.get(key) == present.config.get(key) for key in _KEPT_SIZES):
                    yield folder

    def find(self, weights: str) -> ModelFiles | None:
        if weights == self._present.weights_hash:
            return self._present
        for folder in self._candidates(weights):
            with suppress(InputError, OSError):
                if (found := open_any(folder)).weights_hash == weights:
                    return found
        return None
