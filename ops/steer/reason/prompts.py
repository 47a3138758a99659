"""The words that the model sees. Fixed text comes first, so that servers can cache it."""

from collections.abc import Sequence
from dataclasses import dataclass

_SOLVE = "Solve the problem step by step, and put the final answer in \\boxed{}."
_SUMMARISE = "Summarise the method of this solution in under 70 words. Do not solve it again."
_REWARDS = (
    "Earlier attempts are summarised below. Reward 1 means that an attempt's answer was judged "
    "correct, and reward 0 that it was judged wrong. Build on the good ideas, avoid the mistakes "
    "of the bad ones, and write a better solution."
)
_UNJUDGED = "Earlier attempts are summarised below. Use what helps, and write a better solution."
_GOOD = 0.5


@dataclass(frozen=True)
class Idea:
    """An earlier attempt. With no reward, it is shown with no verdict."""

    summary: str
    answer: str
    reward: float | None

    @property
    def heading(self) -> str:
        if self.reward is None:
            return "Earlier ideas:"
        return "Good ideas (reward 1):" if self.reward >= _GOOD else "Bad ideas (reward 0):"


def solving(question: str, history: Sequence[Idea]) -> str:
    """Bad ideas stand before good ones."""
    parts = [_SOLVE, f"Problem: {question}"]
    if history:
        parts.append(_UNJUDGED if all(idea.reward is None for idea in history) else _REWARDS)
    for heading in sorted({idea.heading for idea in history}):
        ideas = (idea for idea in history if idea.heading == heading)
        lines = (" ".join(f"- {i.summary} Answer: {i.answer}".split()) for i in ideas)
        parts.append("\n".join([heading, *lines]))
    return "\n\n".join([*parts, "Solution:"])


def summarising(solution: str) -> str:
    return f"{_SUMMARISE}\n\nSolution: {solution.strip()}\n\nSummary:"
