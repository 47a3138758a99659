"""Write corrected facts into a model's weights."""

from typing import TYPE_CHECKING

from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.edit.settings import EditSettings

if TYPE_CHECKING:
    from tllm.ops.edit.job import edit_facts

__all__ = ["EditSettings", "Result", "RunOptions", "edit_facts"]
__getattr__ = from_job(__name__, __all__)
