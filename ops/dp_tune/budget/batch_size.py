"""Choose the batch size by cumulative noise (Rehn, Zhao, Heikkilä and Honkela, arXiv 2510.20616).

It needs only N, so it costs no privacy. No torch here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tllm.ops.core.progress import progress
from tllm.ops.dp_tune.budget.accounting import Charge, calibrate

_SMALLEST = 128  # below it, sampling error costs accuracy that cumulative noise does not show
NEAR = 1.1  # of the least cumulative noise
_MOST_STEPS = 50_000  # batches that need more are never near it, and are slow to account


@dataclass(frozen=True)
class Budget:
    """What a run may spend, on how many records or users."""

    units: int
    epochs: float
    epsilon: float
    delta: float
    earlier: Sequence[Charge] = ()
    trials: int = 1

    def steps(self, batch_size: int) -> int:
        return math.ceil(self.epochs * self.units / batch_size)

    def charge(self, batch_size: int, noise_multiplier: float) -> Charge:
        steps = self.trials * self.steps(batch_size)
        return Charge(batch_size / self.units, noise_multiplier, steps)

    def noise(self, batch_size: int, *, exact: bool = True) -> float:
        rate, steps = batch_size / self.units, self.trials * self.steps(batch_size)
        return calibrate(rate, steps, self.epsilon, self.delta, self.earlier, exact=exact)


@dataclass(frozen=True)
class Candidate:
    batch_size: int
    steps: int
    noise_multiplier: float

    @property
    def cumulative_noise(self) -> float:
        return self.noise_multiplier * math.sqrt(self.steps)

    @property
    def step_noise(self) -> float:
        """What the usual rule minimises, which always picks the full batch."""
        return self.noise_multiplier / self.batch_size


def sizes(budget: Budget, fewest_steps: int = 1) -> list[int]:
    """Powers of two, and N itself. If none allows the steps, the largest batch that does."""
    doubling = (_SMALLEST << power for power in range(budget.units.bit_length()))
    found = [size for size in doubling if size < budget.units] + [budget.units]
    found = [size for size in found if fewest_steps <= budget.steps(size) <= _MOST_STEPS]
    return found or [min(max(int(budget.epochs * budget.units / fewest_steps), 1), budget.units)]


def candidates(budget: Budget, batch_sizes: Sequence[int]) -> list[Candidate]:
    found = []
    with progress("Comparing batch sizes", len(batch_sizes)) as advance:
        for size in batch_sizes:
            found.append(Candidate(size, budget.steps(size), budget.noise(size, exact=False)))
            advance(1)
    return found


def recommend(table: Sequence[Candidate], fewest_steps: int) -> int:
    """The smallest batch whose cumulative noise is near the least, of those with enough steps."""
    allowed = [row for row in table if row.steps >= fewest_steps]
    allowed = allowed or [max(table, key=lambda row: row.steps)]
    least = min(row.cumulative_noise for row in allowed)
    return min(row.batch_size for row in allowed if row.cumulative_noise <= NEAR * least)
