"""How far a measured value may worsen before its claim counts as broken."""

from tllm.ops.core.uncertainty import Estimate

_LEAST, _MOST = 0.05, 0.25  # as shares of the value
_MANY_TRIALS = 20


def tolerance(estimate: Estimate) -> float:
    """One standard error, held to the value's own scale: a small one must not multiply unseen."""
    size = abs(estimate.value)
    return min(max(estimate.standard_error or 0, _LEAST * size), _MOST * size)


def rate_tolerance(rate: float, trials: int) -> float:
    """For a share of yes-or-no trials. Of many, one may always flip."""
    error = (rate * (1 - rate) / trials) ** 0.5
    return max(tolerance(Estimate(rate, trials, error)), (trials >= _MANY_TRIALS) / trials)


def bounded(stated: float, value: float) -> float:
    """A stored tolerance, cut down to the value's scale."""
    return min(stated, _MOST * abs(value))
