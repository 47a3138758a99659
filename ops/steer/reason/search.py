"""ME-ICPO on one question (Yu, Yang and colleagues, arXiv 2603.01335), and its baselines."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from tllm.ops.core.generation.replies import Backend, ContextOverflow, Reply
from tllm.ops.steer.reason import prompts
from tllm.ops.steer.reason.answers import Answer, entropy, extract, majority, votes
from tllm.ops.steer.reason.meter import TokenMeter
from tllm.ops.steer.reason.prompts import Idea
from tllm.ops.steer.reason.settings import ReasonSettings

# (solution, its answer, the round's majority answer) -> reward
Judge = Callable[[str, str, str], float | None]


def agrees(solution: str, answer: str, elected: str) -> float:
    return float(answer == elected)


@dataclass(frozen=True)
class SearchOutcome:
    history: list[Idea]
    rounds: list[dict[str, Any]]
    replies: list[Reply]  # the final ones, which vote
    tokens: int
    generations: int
    evicted: int

    @property
    def answers(self) -> list[Answer]:
        return [extract(reply.text) for reply in self.replies]

    @property
    def answer(self) -> Answer:
        return majority(self.answers)


class ReasoningSearch:
    def __init__(
        self, question: str, backend: Backend, settings: ReasonSettings, judge: Judge, seed: int
    ) -> None:
        self._question, self._settings, self._judge = question, settings, judge
        # Seeded by the question, so that neither order nor --resume changes an answer.
        self._random = random.Random(f"{seed}-{question}")
        self._meter = TokenMeter(backend, settings.token_budget, self._random)
        self._reserve = settings.samples * settings.max_new_tokens  # for the final vote
        self._history: list[Idea] = []
        self._evicted = 0

    def run(self) -> SearchOutcome:
        settings, meter, rounds = self._settings, self._meter, []
        last_cost = 0
        for _ in range(settings.rounds if settings.method in {"me-icpo", "random"} else 0):
            before = meter.tokens
            if meter.left - self._reserve < last_cost or (trace := self._round()) is None:
                break
            rounds.append(trace)
            last_cost = meter.tokens - before
        if settings.method == "vote" and settings.token_budget:
            replies = meter.spend(prompts.solving(self._question, []), settings.solving)
        else:
            (replies,) = self._solve(
                [[]], 1 if settings.method == "single" else settings.samples, 0
            )
        spent = (meter.tokens, meter.generations, self._evicted)
        return SearchOutcome(self._history, rounds, replies, *spent)

    def _round(self) -> dict[str, Any] | None:
        """Add one idea to the history. None if the budget ran out first."""
        settings = self._settings
        (replies,) = self._solve([[]], settings.candidates, self._reserve)
        if len(replies) < settings.candidates:
            return None
        answers = [extract(reply.text) for reply in replies]
        counts = votes(answers)
        trace: dict[str, Any] = {"votes": counts, "invalid": answers.count(None), "ideas": []}
        if not counts:
            return trace
        elected = self._random.choice([a for a in counts if counts[a] == max(counts.values())])
        valid = [(r.text, a) for r, a in zip(replies, answers, strict=True) if a is not None]
        if (summaries := self._summaries([solution for solution, _ in valid])) is None:
            return None
        ideas = [
            Idea(summary, answer, self._judge(solution, answer, elected))
            for summary, (solution, answer) in zip(summaries, valid, strict=True)
        ]
        entropies: Sequence[float | None] = [None] * len(ideas)
        if settings.method == "random" or len(ideas) == 1:
            chosen = self._random.randrange(len(ideas))
        else:
            trials = self._solve([[idea] for idea in ideas], settings.lookahead, self._reserve)
            if len(trials[-1]) < settings.lookahead:
                return None
            entropies = found = [entropy([extract(r.text) for r in trial]) for trial in trials]
            chosen = found.index(min(found))
        self._history.append(ideas[chosen])
        described = [
            asdict(idea) | {"entropy": bits, "solution": solution}
            for idea, bits, (solution, _) in zip(ideas, entropies, valid, strict=True)
        ]
        return trace | {"majority": elected, "ideas": described, "chosen": chosen}

    def _summaries(self, solutions: Sequence[str]) -> list[str] | None:
        sampling = self._settings.summarising
        while sampling.max_new_tokens:
            asked = list(map(prompts.summarising, solutions))
            try:
                found = self._meter.sample(asked, 1, sampling, self._reserve)
            except ContextOverflow:  # a summary is meant to be far shorter than its limit
                sampling = replace(sampling, max_new_tokens=sampling.max_new_tokens // 2)
                continue
            return [replies[0].text.strip() for replies in found] if found[-1] else None
        return [""] * len(solutions)

    def _solve(self, trials: Sequence[list[Idea]], n: int, reserve: int) -> list[list[Reply]]:
        """Sample under the history plus each trial. Old ideas go if the context is full."""
        while True:
            asked = [prompts.solving(self._question, self._history + t) for t in trials]
            try:
                return self._meter.sample(asked, n, self._settings.solving, reserve)
            except ContextOverflow:
                if not self._history:
                    raise
                del self._history[0]
                self._evicted += 1
