"""Make a model forget some text, and show how far that worked."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.unlearn.settings import UnlearnSettings

if TYPE_CHECKING:
    from tllm.ops.unlearn.job import unlearn

__all__ = ["Result", "RunOptions", "TrainSettings", "UnlearnSettings", "unlearn"]
__getattr__ = from_job(__name__, __all__)
