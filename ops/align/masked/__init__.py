"""A2D: any-order, any-step stopping for masked diffusion (Jeung et al., arXiv 2509.23286)."""

from tllm.ops.align.masked.job import teach_stopping
from tllm.ops.align.masked.settings import MaskedSettings
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

__all__ = [
    "KeepSettings",
    "MaskedSettings",
    "Result",
    "RunOptions",
    "TrainSettings",
    "teach_stopping",
]
