"""What `steer fit` has read and checked, for the code that needs torch."""

from dataclasses import dataclass

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.options import RunOptions
from tllm.ops.core.storage.publishing import OutputFile
from tllm.ops.core.text.samples import Sample
from tllm.ops.steer.pairs import Pair
from tllm.ops.steer.settings import FitSettings


@dataclass(frozen=True, kw_only=True)
class FitJob:
    """Checked inputs."""

    topics: dict[str, list[Pair]]
    ordinary: list[Sample] | None
    checkpoint: Checkpoint
    layers: list[int]
    settings: FitSettings
    options: RunOptions
    file: OutputFile
