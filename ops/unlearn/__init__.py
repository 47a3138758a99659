"""Make a model forget some text, and show how far that worked."""

from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.unlearn.job import unlearn
from tllm.ops.unlearn.settings import UnlearnSettings

__all__ = ["KeepSettings", "Result", "RunOptions", "TrainSettings", "UnlearnSettings", "unlearn"]
