"""Trajectory trees: a strong agent learns from a weak one (Ye et al., arXiv 2507.18858)."""

from tllm.ops.align.agent.job import play, show_trees, teach_agent
from tllm.ops.align.agent.settings import AgentSettings, PlaySettings
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

__all__ = [
    "AgentSettings",
    "KeepSettings",
    "PlaySettings",
    "Result",
    "RunOptions",
    "TrainSettings",
    "play",
    "show_trees",
    "teach_agent",
]
