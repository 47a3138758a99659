"""Measure any checkpoint. It reaches the other families only through their claims."""

from tllm.ops.audit.differences import diff
from tllm.ops.audit.inspection import inspect_checkpoint
from tllm.ops.audit.job import audit
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.eval.job import evaluate
from tllm.ops.eval.settings import EvalSettings

__all__ = [
    "EndpointSettings",
    "EvalSettings",
    "Result",
    "RunOptions",
    "audit",
    "diff",
    "evaluate",
    "inspect_checkpoint",
]
