"""Fit a model to examples or to preferences."""

from tllm.ops.align.job import distill, dpo, sft
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

__all__ = ["KeepSettings", "Result", "RunOptions", "TrainSettings", "distill", "dpo", "sft"]
