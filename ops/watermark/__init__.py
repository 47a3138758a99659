"""Mark a code model so that its owner can recognise it: CodeGenGuard, with an exact test."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.watermark.settings import WatermarkSettings

if TYPE_CHECKING:
    from tllm.ops.watermark.job import EndpointSettings, Suspect, embed, verify

__all__ = [
    "EndpointSettings",
    "Result",
    "RunOptions",
    "Suspect",
    "TrainSettings",
    "WatermarkSettings",
    "embed",
    "verify",
]
__getattr__ = from_job(__name__, __all__)
