"""Tune a model on private data, with differential privacy."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.dp_tune.settings import PrivacySettings

if TYPE_CHECKING:
    from tllm.ops.dp_tune.job import account, dp_tune, plan

__all__ = ["PrivacySettings", "Result", "RunOptions", "account", "dp_tune", "plan"]
__getattr__ = from_job(__name__, __all__)
