"""Dyslexify: switch off the heads that read printed words (Hufe et al., arXiv 2508.20570)."""

from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.steer.heads.job import classify_images, silence_heads
from tllm.ops.steer.heads.settings import HeadSettings

__all__ = ["HeadSettings", "Result", "RunOptions", "classify_images", "silence_heads"]
