"""ME-ICPO: answers from sampling, summaries and minimum-entropy selection."""

from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.steer.reason.job import reason
from tllm.ops.steer.reason.settings import ReasonSettings

__all__ = ["EndpointSettings", "ReasonSettings", "Result", "RunOptions", "reason"]
