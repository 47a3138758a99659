"""What a fitted probit says of one person, or of everyone."""

import math
from collections.abc import Sequence
from itertools import combinations, pairwise

import numpy as np
from scipy.special import log_ndtr, ndtri_exp, softmax

from tllm.ops.align.preferences.orders import Floats
from tllm.ops.align.preferences.probit import Probit

_MOST_MENUS = 2000
Known = Sequence[Sequence[int]]  # a person's earlier rankings


def draw(
    model: Probit, known: Known, count: int, chance: np.random.Generator
) -> tuple[Floats, Floats]:
    """Utilities [count, items] that agree with the rankings, and their weights.

    This is the GHK sampler: each known difference is drawn in turn, truncated above zero. Keeping
    only the draws that happen to agree would leave none for a long ranking.
    """
    size, logs = len(model.means), np.zeros(count)
    means, covariance = np.tile(model.means, (count, 1)), model.covariance + 1e-9 * np.eye(size)
    for better, worse in dict.fromkeys(pair for ranking in known for pair in pairwise(ranking)):
        lead, along = means[:, better] - means[:, worse], covariance[better] - covariance[worse]
        if (variance := along[better] - along[worse]) < 1e-11:  # earlier answers settle it
            logs[lead <= 0] = -np.inf
            continue
        logs += (kept := log_ndtr(lead / np.sqrt(variance)))
        shocks = -ndtri_exp(kept + np.log1p(-chance.random(count)))
        means += np.outer(shocks, along / np.sqrt(variance))
        covariance = covariance - np.outer(along, along) / variance
    values, vectors = np.linalg.eigh(covariance)
    rest = chance.normal(size=(count, size)) * np.sqrt(values.clip(0)) @ vectors.T
    return means + rest, softmax(logs) if np.isfinite(logs).any() else np.zeros(count)


def menu_value(utilities: Floats, menu: Sequence[int]) -> float:
    """The mean utility of each person's favourite on it."""
    return float(utilities[:, list(menu)].max(1).mean())


def choose_menu(utilities: Floats, size: int) -> tuple[list[int], bool]:
    """And whether every menu was tried. If not, it is built greedily and improved by swaps."""
    items = range(utilities.shape[1])
    if math.comb(len(items), size) <= _MOST_MENUS:
        return list(max(combinations(items, size), key=lambda m: menu_value(utilities, m))), True

    def best_addition(menu: list[int]) -> int:
        values = np.maximum(utilities, utilities[:, menu].max(1, initial=-np.inf)[:, None]).mean(0)
        values[menu] = -np.inf
        return int(values.argmax())

    menu: list[int] = []
    for _ in range(4 * size):
        kept = menu[len(menu) == size :]
        menu = [*kept, best_addition(kept)]
    return sorted(menu), False
