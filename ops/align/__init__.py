"""Fit a model to examples or to preferences."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

if TYPE_CHECKING:
    from tllm.ops.align.job import distill, dpo, sft

__all__ = ["Result", "RunOptions", "TrainSettings", "distill", "dpo", "sft"]
__getattr__ = from_job(__name__, __all__)
