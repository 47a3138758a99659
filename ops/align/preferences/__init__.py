"""Correlated probit from three-way rankings (Cherapanamjeri et al., arXiv 2510.15839)."""

from tllm.ops.align.preferences.job import best_menu, export_types, fit_preferences, predict_choice
from tllm.ops.align.preferences.settings import PreferenceSettings
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result

__all__ = [
    "PreferenceSettings",
    "Result",
    "RunOptions",
    "best_menu",
    "export_types",
    "fit_preferences",
    "predict_choice",
]
