"""Mend the claims that an audit finds broken."""

from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.repair.job import repair

__all__ = ["Result", "RunOptions", "repair"]
