"""A2D: any-order, any-step stopping for masked diffusion (Jeung et al., arXiv 2509.23286)."""

from typing import TYPE_CHECKING

from tllm.ops.align.masked.settings import MaskedSettings
from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

if TYPE_CHECKING:
    from tllm.ops.align.masked.job import teach_stopping

__all__ = ["MaskedSettings", "Result", "RunOptions", "TrainSettings", "teach_stopping"]
__getattr__ = from_job(__name__, __all__)
