"""HoE: one bundle of experts for any trade-off between objectives (Li et al., arXiv 2505.20925)."""

from tllm.ops.align.experts.job import bundle_experts, export_mixture, sweep_preferences
from tllm.ops.align.experts.settings import ExpertSettings
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result

__all__ = [
    "ExpertSettings",
    "KeepSettings",
    "Result",
    "RunOptions",
    "bundle_experts",
    "export_mixture",
    "sweep_preferences",
]
