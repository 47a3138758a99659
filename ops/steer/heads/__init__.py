"""Dyslexify: switch off the heads that read printed words (Hufe et al., arXiv 2508.20570)."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.steer.heads.settings import HeadSettings

if TYPE_CHECKING:
    from tllm.ops.steer.heads.job import classify_images, silence_heads

__all__ = ["HeadSettings", "Result", "RunOptions", "classify_images", "silence_heads"]
__getattr__ = from_job(__name__, __all__)
