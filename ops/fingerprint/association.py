"""Rank statistics of transfer. What is undefined is NaN."""

import math
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from tllm.ops.core.uncertainty import auroc
from tllm.ops.fingerprint.outcomes import Floats

_FEWEST_MODELS, _PERMUTATIONS, _RESAMPLES = 5, 5040, 200


def interval(strength: Floats, success: NDArray[np.bool_], seed: int) -> list[float] | None:
    """95%, from resampled cases."""
    if math.isnan(auroc(strength, success)):
        return None
    cases = np.random.default_rng(seed).integers(len(success), size=(_RESAMPLES, len(success)))
    return list(map(float, np.nanquantile(auroc(strength[cases], success[cases]), [0.025, 0.975])))


def mantel(first: Floats, second: Floats, seed: int) -> tuple[float, float]:
    """Spearman's correlation of two symmetric matrices, and its one-sided p-value.

    Pairs share models, so it is the models that are permuted. One with a gap is left out.
    """
    from scipy.stats import rankdata

    while (gaps := np.isnan(second) & ~np.eye(len(second), dtype=bool)).any():
        kept = np.delete(np.arange(len(second)), gaps.sum(0).argmax())
        first, second = first[np.ix_(kept, kept)], second[np.ix_(kept, kept)]
    if (count := len(first)) < 3:
        return math.nan, math.nan
    if math.factorial(count) <= _PERMUTATIONS:
        orders = np.array(list(permutations(range(count))))
    else:
        orders = np.tile(np.arange(count), (_PERMUTATIONS, 1))
        orders[1:] = np.random.default_rng(seed).permuted(orders[1:], axis=1)
    rows, columns = np.triu_indices(count, 1)
    x = rankdata(first[orders[:, rows], orders[:, columns]], axis=1) - (len(rows) + 1) / 2
    y = rankdata(second[rows, columns]) - (len(rows) + 1) / 2
    if not (x.any() and y.any()):
        return math.nan, math.nan
    found = x @ y / math.sqrt((x[0] @ x[0]) * (y @ y))  # the first order changes nothing
    p_value = float((found >= found[0] - 1e-12).mean()) if count >= _FEWEST_MODELS else math.nan
    return float(found[0]), p_value
