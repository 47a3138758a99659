"""The baselines that assume no correlation: Plackett-Luce, and Bradley-Terry on split pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from tllm.ops.align.preferences.orders import Counts, Floats, Ints


@dataclass(frozen=True)
class Logit:
    means: Floats

    def log_probabilities(self, orders: Ints) -> Floats:
        stages = (self.means[orders[:, first:]] for first in range(orders.shape[1] - 1))
        found: Floats = np.sum([log_softmax(stage, 1)[:, 0] for stage in stages], 0)
        return found


def _fit(items: int, stages: Sequence[tuple[Ints, Floats]]) -> Logit:
    """In each stage's rows, the first item was chosen from among them all."""
    scale = items / sum(counts.sum() for _, counts in stages)

    def loss(means: Floats) -> tuple[float, Floats]:
        value, slopes = float(means @ means) / 2, means.copy()  # the probit's prior
        for orders, counts in stages:
            logs = log_softmax(means[orders], 1)
            value -= counts @ logs[:, 0]
            slopes += np.bincount(orders.ravel(), (counts[:, None] * np.exp(logs)).ravel(), items)
            slopes -= np.bincount(orders[:, 0], counts, items)
        return scale * value, scale * slopes

    return Logit(minimize(loss, np.zeros(items), jac=True, method="L-BFGS-B", tol=1e-11).x)


def plackett_luce(counts: Counts) -> Logit:
    triples = [(counts.triples[:, first:], counts.of_triples) for first in (0, 1)]
    return _fit(counts.items, [*triples, (counts.pairs, counts.of_pairs)])


def bradley_terry(counts: Counts) -> Logit:
    wins = counts.wins
    return _fit(counts.items, [(np.argwhere(wins), wins[wins > 0])])
