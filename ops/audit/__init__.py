"""Measure any checkpoint. This family alone may use the others' checks."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.eval.settings import EvalSettings

if TYPE_CHECKING:
    from tllm.ops.audit.job import audit, diff, evaluate

__all__ = ["EvalSettings", "Result", "RunOptions", "audit", "diff", "evaluate"]
__getattr__ = from_job(__name__, __all__)
