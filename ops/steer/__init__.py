"""Change what a model says, with no training."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.steer.settings import FitSettings

if TYPE_CHECKING:
    from tllm.ops.steer.job import bake_profiles, export_profiles, fit_profile

__all__ = ["FitSettings", "Result", "RunOptions", "bake_profiles", "export_profiles", "fit_profile"]
__getattr__ = from_job(__name__, __all__)
