"""Correlated probit from three-way rankings (Cherapanamjeri et al., arXiv 2510.15839)."""

from typing import TYPE_CHECKING

from tllm.ops.align.preferences.settings import PreferenceSettings
from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result

if TYPE_CHECKING:
    from tllm.ops.align.preferences.job import (
        best_menu,
        export_types,
        fit_preferences,
        predict_choice,
    )

__all__ = [
    "PreferenceSettings",
    "Result",
    "RunOptions",
    "best_menu",
    "export_types",
    "fit_preferences",
    "predict_choice",
]
__getattr__ = from_job(__name__, __all__)
