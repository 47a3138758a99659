"""ME-ICPO: answers from sampling, summaries and minimum-entropy selection."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.steer.reason.settings import ReasonSettings

if TYPE_CHECKING:
    from tllm.ops.core.generation.endpoint import EndpointSettings
    from tllm.ops.steer.reason.job import reason

__all__ = ["EndpointSettings", "ReasonSettings", "Result", "RunOptions", "reason"]
__getattr__ = from_job(__name__, __all__)
