"""A repair's checked inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tllm.ops.audit.job import Quantize
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.options import RunOptions
from tllm.ops.core.settings import Place
from tllm.ops.core.text.samples import Sample


@dataclass(frozen=True, kw_only=True)
class RepairJob:
    checkpoint: Checkpoint  # with the lineage whose claims are to hold
    given: Mapping[str, Place]
    search: Sequence[Path]  # for earlier checkpoints
    quantize: Quantize | None  # the rounding under which it audits
    keep: Sequence[Sample]
    system: str | None
    steps: int
    options: RunOptions

    @property
    def reading(self) -> RunOptions:
        """For the audits and edits within it."""
        return self.options.replace(require=(), base=None, dtype="auto")
