"""Trajectory trees: a strong agent learns from a weak one (Ye et al., arXiv 2507.18858)."""

from typing import TYPE_CHECKING

from tllm.ops.align.agent.settings import AgentSettings, PlaySettings
from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

if TYPE_CHECKING:
    from tllm.ops.align.agent.job import play, teach_agent

__all__ = [
    "AgentSettings",
    "PlaySettings",
    "Result",
    "RunOptions",
    "TrainSettings",
    "play",
    "teach_agent",
]
__getattr__ = from_job(__name__, __all__)
