"""The KL divergence from the starting model, on the rows that are to stay as they are."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.keeping.practice import Practice
from tllm.ops.core.models.likelihood import OutputSpec
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.rehearsal import trained_reader
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel, Vector


class Held:
    """Rows with what the model makes of them now, dealt out `size` to a step.

    Each token's divergence counts `weight` times, and a reply's first one `opening` times more.
    """

    def __init__(
        self,
        trainable: TrainableModel,
        examples: Sequence[Example],
        *,
        size: int,
        steps: int,
        seed: int,
        weight: float = 1,
        opening: float = 1,
    ) -> None:
        rows = subsample(examples, size * steps, seed)
        # A row that is repeated is dealt as often, and read once.
        distinct = {(tuple(row.tokens), tuple(row.scored)): row for row in rows}
        places = {key: at for at, key in enumerate(distinct)}
        self._places = [places[tuple(row.tokens), tuple(row.scored)] for row in rows]
        self._start = Practice(trained_reader(trainable), Drill("same", [*distinct.values()]))
        self._size, self._seed, self._weight, self._opening = size, seed, weight, opening

    def batch(self, step: int) -> list[int]:
        dealt = batch_at(step, len(self._places), self._size, self._seed)
        return [self._places[at] for at in dealt]

    def example(self, row: int) -> Example:
        return self._start.examples[row]

    def loss(self, row: int, now: Tensor) -> Tensor:
        drift = self._start.drift(row, now)
        more = (self._opening - 1) * bool(self.example(row).sample.messages)
        return self._weight * (drift.sum() + more * drift[0])


def rows_in(tokens: float, examples: Sequence[Example]) -> int:
    """How many rows have about that many scored tokens."""
    some = subsample(examples, 256)
    return math.ceil(tokens * len(some) / sum(len(example.scored) for example in some))


def held_gradient(
    trainable: TrainableModel, sets: Sequence[Held], step: int, *, mean: bool = False
) -> tuple[float, Vector]:
    """Of the sum over the step's tokens, or of their mean."""
    batch = [(held, row) for held in sets for row in held.batch(step)]
    examples = [held.example(row) for held, row in batch]
    count = sum(len(example.scored) for example in examples) if mean else 1

    def loss(reading: ModelOutput) -> Tensor:
        found = zip(reading.rows, reading.log_probs, strict=True)
        return (
            torch.stack([batch[at][0].loss(batch[at][1], now) for at, now in found]).sum() / count
        )

    return trainable.gradient(examples, loss, OutputSpec(whole=True))
