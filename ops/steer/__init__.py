"""Change what a model says, with no training."""

from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.steer.job import bake_profiles, export_profiles, fit_profile
from tllm.ops.steer.settings import FitSettings

__all__ = [
    "FitSettings",
    "KeepSettings",
    "Result",
    "RunOptions",
    "bake_profiles",
    "export_profiles",
    "fit_profile",
]
