"""Tune a model on private data, with differential privacy."""

from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.dp_tune.job import account, dp_tune
from tllm.ops.dp_tune.planning import plan
from tllm.ops.dp_tune.settings import PrivacySettings

__all__ = ["KeepSettings", "PrivacySettings", "Result", "RunOptions", "account", "dp_tune", "plan"]
