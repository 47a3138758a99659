"""Replay: drills beside each training step, and more of them afterwards if any has slipped."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tllm.ops.core.keeping.practice import Practice, Reader
from tllm.ops.core.models.likelihood import OutputSpec
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel, Vector

Batch = list[tuple[Practice, int]]
_REPLAYED_SHARE, _FEWEST_TOKENS = 0.25, 160  # of a step's own tokens
_WEIGHT = 2.0
_MENDING_TOKENS = 512  # in a step
_WHOLE_CHECK = 4  # one check in this many reads every drill
_CHECK_STEPS = 4  # the fewest between two checks
_EMPHASIS, _MOST_EMPHASIS = 4, 24  # of a drill that slips: at each check, and in all


def _shuffles(rows: Sequence[int], chance: random.Random) -> Iterator[int]:
    return itertools.chain.from_iterable(chance.sample(rows, len(rows)) for _ in itertools.count())


class _Dealer:
    """Shares a step's tokens among the drills, and goes through each one's rows by turns."""

    def __init__(self, practices: Sequence[Practice], seed: int) -> None:
        self._chance = random.Random(seed)
        self.shares = {practice: 1.0 for practice in practices if practice.examples}
        self._credit = dict.fromkeys(self.shares, 0.0)
        self._rows = {p: _shuffles(range(len(p.examples)), self._chance) for p in self.shares}
        self._urgent: dict[Practice, Iterator[int]] = {}

    def stress(self, slipped: dict[Practice, list[int]]) -> None:
        """A drill that slips gets more tokens, and most of them go to the rows that are wrong."""
        self._urgent = {p: _shuffles(rows, self._chance) for p, rows in slipped.items()}
        for practice, share in self.shares.items():
            changed = share * (_EMPHASIS if practice in slipped else 0.6)
            self.shares[practice] = min(max(changed, 1), _MOST_EMPHASIS)

    def deal(self, tokens: float) -> Batch:
        batch, total = [], sum(self.shares.values())
        for practice, share in self.shares.items():
            self._credit[practice] += tokens * share / total
            taken: set[int] = set()
            while self._credit[practice] > 0:
                is_urgent = practice in self._urgent and self._chance.random() < 0.7
                row = next((self._urgent if is_urgent else self._rows)[practice])
                self._credit[practice] -= len(practice.examples[row].tokens)
                taken.add(row)
            batch += [(practice, row) for row in sorted(taken)]
        return batch


def _gradient(trainable: TrainableModel, batch: Batch) -> tuple[float, Vector]:
    def loss(reading: ModelOutput) -> Tensor:
        found = zip(reading.rows, reading.log_probs, strict=True)
        parts = [batch[at][0].loss(batch[at][1], now) for at, now in found]
        return torch.stack(parts).sum() / len(batch)

    examples = [practice.examples[row] for practice, row in batch]
    return trainable.gradient(examples, loss, OutputSpec(whole=True))


def trained_reader(trainable: TrainableModel) -> Reader:
    return lambda examples, top: trainable.read(examples, OutputSpec(top=top)).log_probs


class Rehearsing(TrainStep):
    """Another step, with the drills' gradient added to its own."""

    def __init__(
        self, inner: TrainStep, practices: Sequence[Practice], tokens: float, seed: int
    ) -> None:
        super().__init__(inner.trainable)
        self._inner, self.kept, self.descent = inner, inner.kept, inner.descent
        self._tokens = max(_REPLAYED_SHARE * tokens, _FEWEST_TOKENS)
        self._dealer, self._dealt = _Dealer(practices, seed), 0

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        gradient, row = self._inner.gradient(step)
        for _ in range(self._dealt, step + 1):  # a resumed run passes over the earlier batches
            batch = self._dealer.deal(self._tokens)
        self._dealt = step + 1
        if not (batch and step):  # at the start the drills' gradient is rounding noise
            return gradient, row
        loss, holding = _gradient(self.trainable, batch)
        # Methods' gradients differ a hundredfold in size, so a large one raises the drills' too.
        own, theirs = self.trainable.norm(gradient), self.trainable.norm(holding)
        scale = max(own, 1) * min(_WEIGHT / 4, _WEIGHT / max(theirs, 1e-12))
        torch._foreach_add_(gradient, holding, alpha=scale)
        return gradient, row | {"replay_loss": loss}

    def review(self, log: Sequence[LogRow]) -> LogRow:
        return self._inner.review(log)

    def exhausted(self) -> bool:
        return self._inner.exhausted()


class _Mending(TrainStep):
    def __init__(self, trainable: TrainableModel, practices: Sequence[Practice], seed: int) -> None:
        super().__init__(trainable)
        self._practices, self._dealer = practices, _Dealer(practices, seed)
        self.strained: set[Practice] = set()  # those that have slipped at some check
        self._slipped: dict[Practice, list[int]] = {}
        self._checks = self._due = 0

    def check(self, step: int = 0) -> int:
        """How many drills slip. The others are read again when none does, and now and then."""
        read = trained_reader(self.trainable)

        def failing(practices: Iterable[Practice]) -> dict[Practice, list[int]]:
            return {p: rows for p in practices if (rows := p.slipped(read, safely=True))}

        found, self._checks = failing(self._slipped), self._checks + 1
        if not found or self._checks % _WHOLE_CHECK == 0:
            found |= failing(p for p in self._practices if p not in self._slipped)
        self._slipped, self.strained = found, self.strained | found.keys()
        self._dealer.stress(found)
        tokens = sum(len(e.tokens) for p in found for e in p.drill.watched or p.examples)
        self._due = step + max(_CHECK_STEPS, 2 * tokens // _MENDING_TOKENS)  # a fifth of the time
        return len(found)

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        while not (batch := self._dealer.deal(_MENDING_TOKENS)):
            pass
        loss, gradient = _gradient(self.trainable, batch)
        return gradient, {"loss": loss, "mending": True}

    def review(self, log: Sequence[LogRow]) -> LogRow:
        if len(log) < self._due:
            return {}
        return {"slipped": count} if (count := self.check(len(log))) else {"stopped": "mended"}


def has_slipped(trainable: TrainableModel, practices: Sequence[Practice]) -> bool:
    return any(practice.slipped(trained_reader(trainable), safely=True) for practice in practices)


def mend(
    trainable: TrainableModel, practices: Sequence[Practice], plan: TrainPlan, seed: int
) -> tuple[list[LogRow], set[Practice]]:
    """Train until every drill holds, or the plan ends. Gives the log, and those that needed it."""
    step = _Mending(trainable, practices, seed)
    plan = replace(plan, schedule="linear", warmup_steps=min(4, plan.steps - 1), max_grad_norm=1.0)
    return Loop(step, replace(plan, weight_decay=0.0)).run() if step.check() else [], step.strained
