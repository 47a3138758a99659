"""Write corrected facts into a model's weights."""

from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.edit.job import edit_facts, list_facts, remove_facts, sync_facts
from tllm.ops.edit.settings import EditSettings

__all__ = [
    "EditSettings",
    "KeepSettings",
    "Result",
    "RunOptions",
    "edit_facts",
    "list_facts",
    "remove_facts",
    "sync_facts",
]
