"""HoE: one bundle of experts for any trade-off between objectives (Li et al., arXiv 2505.20925)."""

from typing import TYPE_CHECKING

from tllm.ops.align.experts.settings import ExpertSettings
from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result

if TYPE_CHECKING:
    from tllm.ops.align.experts.job import bundle_experts, export_mixture, sweep_preferences

__all__ = [
    "ExpertSettings",
    "Result",
    "RunOptions",
    "bundle_experts",
    "export_mixture",
    "sweep_preferences",
]
__getattr__ = from_job(__name__, __all__)
