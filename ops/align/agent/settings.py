"""What a user can set about exploring and about learning from episodes."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import InputError, check_choice, check_range

AgentMethod = Literal["mcts", "tree-dpo", "all", "best", "dpo"]
PolicyName = Literal["model", "random", "solution"]


def seed_range(flag: str, text: str) -> range:
    match = re.fullmatch(r"\s*(?:(\d{1,9}):)?(\d{1,9})\s*", text)
    if not match or not (seeds := range(int(match[1] or 0), int(match[2]))):
        raise InputError(f"--{flag} {text!r}: write a count, or FIRST:END such as 1000:1100.")
    return seeds


@dataclass(frozen=True, kw_only=True)
class PlaySettings:
    """Each field is the flag of the same name."""

    seeds: str = "1000:1100"
    samples: int = 1
    temperature: float = 0.0
    max_steps: int = 20

    def __post_init__(self) -> None:
        seed_range("seeds", self.seeds)
        check_range(self, "samples", "max_steps", least=1)
        check_range(self, "temperature", least=0)


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """Each field is the flag of the same name."""

    method: AgentMethod = "mcts"
    min_reward: float = 0.0
    iterations: int = 1000
    exploration: float = 1.41
    beta: float = 0.1
    seeds: str = "100"
    eval_seeds: str = "1000:1100"
    samples: int = 6
    temperature: float = 1.0
    max_steps: int = 20

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(AgentMethod))
        check_range(self, "min_reward", least=0, most=1)
        check_range(self, "iterations", "beta", above=0)
        check_range(self, "exploration", least=0)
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
