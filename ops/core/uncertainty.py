"""A measured number with its sample size and standard error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any


@dataclass(frozen=True)
class Estimate:
    value: float
    n: int
    standard_error: float | None = None


Estimates = dict[str, Estimate]


def mean_of(values: Sequence[float]) -> Estimate:
    count = len(values)
    error = stdev(map(float, values)) / math.sqrt(count) if count > 1 else None
    return Estimate(fmean(values), count, error)


def ratio_of(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """A ratio of two sums over the same rows, with the delta method's error."""
    value = sum(numerators) / sum(denominators)
    rest = mean_of([a - value * b for a, b in zip(numerators, denominators, strict=True)])
    error = rest.standard_error and rest.standard_error / fmean(denominators)
    return Estimate(value, rest.n, error)


def auroc(scores: Any, positive: Any) -> Any:
    """The chance that a positive row outscores another, with ties as half; NaN with one class.

    Arrays [..., rows] -> [...], so that a bootstrap takes one call.
    """
    import numpy as np
    from scipy.stats import rankdata  # slow to import

    positive = np.asarray(positive, bool)
    hits, misses = positive.sum(-1), (~positive).sum(-1)
    above = (rankdata(scores, axis=-1) * positive).sum(-1) - hits * (hits + 1) / 2
    with np.errstate(invalid="ignore"):
        return above / (hits * misses)


def auc(members: Sequence[float], others: Sequence[float]) -> Estimate:
    """The `auroc` of members against other rows, with DeLong's standard error."""
    from scipy.stats import rankdata

    count, ranks = len(members), rankdata([*members, *others])
    wins = mean_of((ranks[:count] - rankdata(members)) / len(others))
    losses = mean_of((ranks[count:] - rankdata(others)) / count)
    errors = [e for e in (wins.standard_error, losses.standard_error) if e is not None]
    value = float(auroc(ranks, [True] * count + [False] * len(others)))
    return Estimate(value, len(ranks), math.hypot(*errors) if len(errors) == 2 else None)


def values(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """For a result's metrics."""
    return {name: estimate.value for name, estimate in estimates.items()}


def uncertainty(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    """For a result's details."""
    spread = {k: {"n": e.n, "standard_error": e.standard_error} for k, e in estimates.items()}
    return {"uncertainty": spread}
