"""The privacy loss distribution of one Poisson-sampled Gaussian step. No torch here."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tllm.ops.core.errors import import_extra


def _deltas(loss: Any, epsilons: NDArray[np.float64], removes: bool) -> NDArray[np.float64]:
    """δ at each ε: the library's `get_delta_for_epsilon`, without its loop in Python."""
    rate, sign = loss.sampling_prob, 1 if removes else -1
    # The loss that the Gaussian alone has where the sampled one has ε; -inf beyond its range.
    with np.errstate(divide="ignore"):
        rest = np.minimum(np.log1p(-rate) - sign * epsilons, 0)
        unsampled = sign * epsilons + np.log(-np.expm1(rest)) - math.log(rate)
    cut = -sign * (0.5 + unsampled * loss.standard_deviation**2)
    deltas = loss.mu_upper_cdf(cut) - np.exp(epsilons + loss.mu_lower_log_cdf(cut))
    return np.asarray(np.clip(deltas, 0, 1))


def step_distribution(rate: float, noise: float, grid: float) -> Any:
    """What the library's `from_gaussian_mechanism` gives: pessimistic connect-the-dots."""
    distributions, mechanisms, masses = (
        import_extra(f"dp_accounting.pld.{name}", "dp")
        for name in ("privacy_loss_distribution", "privacy_loss_mechanism", "pld_pmf")
    )

    def side(removes: bool) -> Any:
        kind = mechanisms.AdjacencyType["REMOVE" if removes else "ADD"]
        loss = mechanisms.GaussianPrivacyLoss(noise, sampling_prob=rate, adjacency_type=kind)
        bounds = loss.connect_dots_bounds()
        low, high = math.floor(bounds.epsilon_lower / grid), math.ceil(bounds.epsilon_upper / grid)
        deltas = _deltas(loss, np.arange(low, high + 1) * grid, removes)
        return masses.create_pmf_pessimistic_connect_dots_fixed_gap(grid, low, high, deltas)

    return distributions.PrivacyLossDistribution(side(True), side(False) if rate < 1 else None)
