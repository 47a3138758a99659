"""ε from noise, and noise from ε, by privacy loss distributions. No torch here."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tllm.ops.core.errors import InputError, import_extra

# Grids for the privacy loss. Both round against us, so each gives an upper bound on ε.
FINE, COARSE = 1e-4, 2e-3
LEAST_NOISE, _MOST_NOISE = 0.3, 1e4
_NUDGE = 1.001
_TOLERANCE = 5e-4  # in the logarithm of the noise


@dataclass(frozen=True)
class Charge:
    """Steps of the Poisson-sampled Gaussian mechanism, for add/remove neighbours."""

    sample_rate: float
    noise_multiplier: float
    steps: int


def _deltas(loss: Any, low: int, high: int, grid: float, removes: bool) -> Any:
    """δ at each ε of the grid: the library's `get_delta_for_epsilon`, without its Python loop."""
    import numpy as np  # slow to import, and --help needs none of it

    epsilons = np.arange(low, high + 1) * grid
    rate, sign = loss.sampling_prob, 1 if removes else -1
    # The loss that the Gaussian alone has where the sampled one has ε; -inf beyond its range.
    with np.errstate(divide="ignore"):
        rest = np.minimum(np.log1p(-rate) - sign * epsilons, 0)
        unsampled = sign * epsilons + np.log(-np.expm1(rest)) - math.log(rate)
    cut = -sign * (0.5 + unsampled * loss.standard_deviation**2)
    deltas = loss.mu_upper_cdf(cut) - np.exp(epsilons + loss.mu_lower_log_cdf(cut))
    return np.clip(deltas, 0, 1)


def step_distribution(rate: float, noise: float, grid: float) -> Any:
    """One step, as the library's `from_gaussian_mechanism`: pessimistic connect-the-dots."""
    distributions, mechanisms, masses = (
        import_extra(f"dp_accounting.pld.{name}", "dp")
        for name in ("privacy_loss_distribution", "privacy_loss_mechanism", "pld_pmf")
    )

    def side(removes: bool) -> Any:
        kind = mechanisms.AdjacencyType["REMOVE" if removes else "ADD"]
        loss = mechanisms.GaussianPrivacyLoss(noise, sampling_prob=rate, adjacency_type=kind)
        bounds = loss.connect_dots_bounds()
        low, high = math.floor(bounds.epsilon_lower / grid), math.ceil(bounds.epsilon_upper / grid)
        deltas = _deltas(loss, low, high, grid, removes)
        return masses.create_pmf_pessimistic_connect_dots_fixed_gap(grid, low, high, deltas)

    return distributions.PrivacyLossDistribution(side(True), side(False) if rate < 1 else None)


@lru_cache(maxsize=32)
def _distribution(charge: Charge, grid: float) -> Any:
    whole = charge.sample_rate == 1  # then the steps are one Gaussian, exactly
    noise = charge.noise_multiplier / (math.sqrt(charge.steps) if whole else 1)
    step = step_distribution(charge.sample_rate, noise, grid)
    return step if whole else step.self_compose(charge.steps)


@lru_cache(maxsize=1024)
def _epsilon(charges: tuple[Charge, ...], delta: float, grid: float) -> float:
    # Tiny noise spreads the loss so widely that a fine grid would fill the memory.
    spread = max(c.steps * c.sample_rate / c.noise_multiplier**2 for c in charges)
    grid *= 10 ** max(0, math.ceil(math.log10(spread / 200)))
    total = _distribution(charges[0], grid)
    for charge in charges[1:]:
        total = total.compose(_distribution(charge, grid))
    return float(total.get_epsilon_for_delta(delta))


def spent(charges: Sequence[Charge], delta: float, grid: float = FINE) -> float:
    """The ε of all the charges together."""
    taken = tuple(charge for charge in charges if charge.steps)
    return _epsilon(taken, delta, grid) if taken else 0.0


def calibrate(
    sample_rate: float,
    steps: int,
    epsilon: float,
    delta: float,
    earlier: Sequence[Charge] = (),
    *,
    exact: bool = True,
) -> float:
    """About the least noise multiplier with which the steps keep the total within `epsilon`."""

    from scipy.optimize import brentq

    def excess(log_noise: float, grid: float) -> float:
        charge = Charge(sample_rate, math.exp(log_noise), steps)
        return math.log(min(max(spent([*earlier, charge], delta, grid), 1e-9), 1e9) / epsilon)

    def solve(start: float, stride: float, grid: float) -> float:
        lowest, highest = math.log(LEAST_NOISE), math.log(_MOST_NOISE)
        too_quiet = excess(start, grid) > 0
        while True:
            other = min(max(start + (stride if too_quiet else -stride), lowest), highest)
            if (excess(other, grid) > 0) != too_quiet:
                return float(brentq(excess, start, other, args=(grid,), xtol=_TOLERANCE))
            if other in {lowest, highest}:
                return other
            start, stride = other, min(2 * stride, 0.5)

    # A small ε is made of small steps, which a coarse grid would round up too far.
    rough = min(max(epsilon / math.sqrt(steps) / 30, FINE), COARSE)
    guess = max(1.0, 4 * sample_rate * math.sqrt(steps) / epsilon)
    found = solve(math.log(min(guess, _MOST_NOISE)), 0.25, rough)
    if exact:
        # The fine grid is slow, so it is searched only if it would move the answer.
        gain = excess(found, rough) - excess(found, FINE)
        if abs(gain) > excess(found - _TOLERANCE, rough) - excess(found, rough):
            found = solve(found, 0.005, FINE)
        while found < math.log(_MOST_NOISE) and excess(found, FINE) > 0:
            found += math.log(_NUDGE)
    if found >= math.log(_MOST_NOISE):
        raise InputError(f"No usable amount of noise keeps ε within {epsilon:g}. Raise --epsilon.")
    return math.exp(found)


def affordable(wanted: Charge, epsilon: float, delta: float, earlier: Sequence[Charge]) -> int:
    """How many of the wanted steps keep the total within `epsilon`."""

    def too_many(steps: int) -> bool:
        return spent(merged([*earlier, replace(wanted, steps=steps)]), delta) > epsilon

    if not too_many(wanted.steps):
        return wanted.steps
    return bisect_left(range(1, wanted.steps), True, key=too_many)


def merged(charges: Sequence[Charge]) -> list[Charge]:
    """Equal mechanisms as one, so that a resumed run is accounted as it was planned."""
    steps: dict[tuple[float, float], int] = {}
    for charge in charges:
        key = charge.sample_rate, charge.noise_multiplier
        steps[key] = steps.get(key, 0) + charge.steps
    return [Charge(*key, count) for key, count in steps.items()]
