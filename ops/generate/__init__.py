"""Run a model. This family may use the others' steering, experts and masked decoding."""

from tllm.ops.align.masked.settings import Decoding
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.generate.job import chat, generate

__all__ = ["Decoding", "Result", "RunOptions", "chat", "generate"]
