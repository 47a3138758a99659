"""Mark a code model so that its owner can recognise it: CodeGenGuard, with an exact test."""

from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.ownership.suspects import Suspect
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.watermark.job import embed, verify
from tllm.ops.watermark.settings import WatermarkSettings

__all__ = [
    "EndpointSettings",
    "KeepSettings",
    "Result",
    "RunOptions",
    "Suspect",
    "TrainSettings",
    "WatermarkSettings",
    "embed",
    "verify",
]
