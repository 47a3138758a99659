"""The forms that a model has had, and those of their checkpoints that exist. No torch here."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tllm.ops.audit.claims import step_name
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.storage.lineage import FILE_NAME, read_lineage


@dataclass(frozen=True)
class Stage:
    name: str  # of the change that led to it
    number: int  # of the last step at or before it
    weights: str
    is_step: bool = False
    bits: int | None = None


def list_stages(checkpoint: Checkpoint, bits: int | None) -> list[Stage]:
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


class Shelf:
    """Checkpoints in some folders, found by their weights. A lineage names no paths."""

    def __init__(self, present: Checkpoint, folders: Iterable[Path]) -> None:
        self._present, self._folders = present, list(dict.fromkeys(folders))

    def _candidates(self) -> Sequence[Path]:
        return [
            file.parent
            for folder in self._folders
            for pattern in (FILE_NAME, f"*/{FILE_NAME}")
            for file in sorted(folder.glob(pattern))
        ]

    def find(self, weights: str) -> Checkpoint | None:
        if weights == self._present.weights_hash:
            return self._present
        for folder in self._candidates():
            with suppress(InputError, OSError):  # a neighbour's faults are not this audit's
                said = any(s.weights_after == weights for s in read_lineage(folder).steps[-1:])
                if said and (found := open_checkpoint(folder)).weights_hash == weights:
                    return found
        return None
