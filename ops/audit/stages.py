"""The forms that a model has had, and those of their checkpoints that exist. No torch here."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tllm.ops.core.checkpoints.architectures import UnknownArchitectureError
from tllm.ops.core.checkpoints.files import ModelFiles, open_checkpoint, open_model_files
from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import FILE_NAME, read_lineage, step_name


@dataclass(frozen=True)
class Stage:
    name: str  # of the change that led to it
    number: int  # of the last step at or before it
    weights: str
    is_step: bool = False
    bits: int | None = None


def list_stages(checkpoint: ModelFiles, bits: int | None) -> list[Stage]:
    """Oldest first. A gap between two hashes is a stage of its own."""
    stages: list[Stage] = []

    def reach(weights: str, number: int) -> None:
        if not stages:
            stages.append(Stage("the start", number, weights))
        elif stages[-1].weights != weights:
            stages.append(Stage(f"a change outside tllm after step {number}", number, weights))

    steps = checkpoint.lineage.steps
    for number, step in enumerate(steps, 1):
        reach(step.weights_before, number - 1)
        stages.append(Stage(step_name(number, step), number, step.weights_after, is_step=True))
    reach(weights := checkpoint.weights_hash, len(steps))
    if bits:
        stages.append(Stage(f"rounding to {bits} bits", len(steps), weights, bits=bits))
    return stages


def open_any(reference: Place, base: str | None = None) -> ModelFiles:
    """A language model with any patch or adapter, or a full model of another kind."""
    try:
        checkpoint = open_checkpoint(reference, base, encoders=True)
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
                with suppress(InputError, OSError):  # a neighbour's faults are not this audit's
                    if any(
                        s.weights_after == weights for s in read_lineage(file.parent).steps[-1:]
                    ):
                        yield file.parent
        yield from (folder for folder in self._named if not (folder / FILE_NAME).exists())

    def find(self, weights: str) -> ModelFiles | None:
        if weights == self._present.weights_hash:
            return self._present
        for folder in self._candidates(weights):
            with suppress(InputError, OSError):
                if (found := open_any(folder)).weights_hash == weights:
                    return found
        return None
