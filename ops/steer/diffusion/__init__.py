"""DeRaDiff: choose the strength of alignment while sampling (arXiv 2601.20198)."""

from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.steer.diffusion.job import realign
from tllm.ops.steer.diffusion.settings import DiffusionSettings

__all__ = ["DiffusionSettings", "Result", "RunOptions", "realign"]
