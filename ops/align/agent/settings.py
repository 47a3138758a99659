"""What a user can set about exploring and about learning from episodes."""

import re
from typing import Annotated, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Flag, Settings, Share

AgentMethod = Literal["mcts", "tree-dpo", "all", "best", "dpo"]
PolicyName = Literal["model", "random", "solution"]


def seed_range(flag: str, text: str) -> range:
    match = re.fullmatch(r"\s*(?:(\d{1,9}):)?(\d{1,9})\s*", text)
    if not match or not (seeds := range(int(match[1] or 0), int(match[2]))):
        raise InputError(f"--{flag} {text!r}: write a count, or FIRST:END such as 1000:1100.")
    return seeds


class PlaySettings(Settings):
    """How an agent is rolled out."""

    seeds: Annotated[str, Flag("FIRST:END")] = "1000:1100"
    """The tasks to play, by seed."""
    samples: PositiveInt = 1
    """Episodes for each task."""
    temperature: NonNegativeFloat = 0.0
    """The mean sampling temperature over a task's episodes; 0 is greedy."""
    max_steps: PositiveInt = 20
    """The most actions in an episode."""

    def check(self) -> None:
        seed_range("seeds", self.seeds)


class AgentSettings(Settings):
    """How episodes are collected, and what is taught from them."""

    method: AgentMethod = "mcts"
    """mcts and tree-dpo use trees; the others are baselines."""
    min_reward: Share = 0.0
    """Teach no path below this. A reward of 0 is never taught."""
    merge_above: Share = 0.9
    """Observations that are more alike than this are one state. 1 merges only equal ones."""
    iterations: PositiveInt = 1000
    """MCTS iterations on each tree."""
    exploration: NonNegativeFloat = 1.41
    """The exploration constant of MCTS's upper confidence bound."""
    beta: PositiveFloat = 0.1
    """DPO's β. More keeps the model closer to its start."""
    seeds: Annotated[str, Flag("FIRST:END")] = "100"
    """The tasks to play, by seed."""
    eval_seeds: Annotated[str, Flag("FIRST:END")] = "1000:1100"
    """The tasks to test on, if there is an --env."""
    samples: int = 6
    """Episodes for each task."""
    temperature: float = 1.0
    """The mean sampling temperature over a task's episodes; 0 is greedy."""
    max_steps: int = 20
    """The most actions in an episode."""

    def check(self) -> None:
        unseen, seen = (
            seed_range("eval-seeds", self.eval_seeds),
            seed_range("seeds", self.exploring.seeds),
        )
        if max(seen.start, unseen.start) < min(seen.stop, unseen.stop):
            raise InputError("--seeds and --eval-seeds overlap. Test on tasks that are not taught.")

    @property
    def exploring(self) -> PlaySettings:
        return PlaySettings(
            seeds=self.seeds,
            samples=self.samples,
            temperature=self.temperature,
            max_steps=self.max_steps,
        )

    @property
    def testing(self) -> PlaySettings:
        return PlaySettings(seeds=self.eval_seeds, max_steps=self.max_steps)
