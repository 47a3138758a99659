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


def auc(members: Sequence[float], others: Sequence[float]) -> Estimate:
    """The chance that a member outscores another row, with DeLong's standard error."""
    from scipy import stats  # slow to import

    count, ranks = len(members), stats.rankdata([*members, *others])
    wins = mean_of((ranks[:count] - stats.rankdata(members)) / len(others))
    losses = mean_of((ranks[count:] - stats.rankdata(others)) / count)
    errors = [e for e in (wins.standard_error, losses.standard_error) if e is not None]
    return Estimate(wins.value, len(ranks), math.hypot(*errors) if len(errors) == 2 else None)


def values(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """For a result's metrics."""
    return {name: estimate.value for name, estimate in estimates.items()}


def uncertainty(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    """For a result's details."""
    spread = {k: {"n": e.n, "standard_error": e.standard_error} for k, e in estimates.items()}
    return {"uncertainty": spread}
