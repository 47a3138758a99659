"""DeRaDiff: choose the strength of alignment while sampling (arXiv 2601.20198)."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.steer.diffusion.settings import DiffusionSettings

if TYPE_CHECKING:
    from tllm.ops.steer.diffusion.job import realign

__all__ = ["DiffusionSettings", "Result", "RunOptions", "realign"]
__getattr__ = from_job(__name__, __all__)
