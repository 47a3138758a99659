"""Write corrected facts into a model's weights."""

from typing import TYPE_CHECKING, Any

from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.edit.settings import EditSettings

if TYPE_CHECKING:
    from tllm.ops.edit.job import edit_facts

__all__ = ["EditSettings", "Result", "RunOptions", "edit_facts"]


def __getattr__(name: str) -> Any:
    # Imported on first use, which keeps `tllm --help` quick.
    if name == "edit_facts":
        from tllm.ops.edit.job import edit_facts

        return edit_facts
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
