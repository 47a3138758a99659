"""The paper's moment estimator. The formulas are our reconstruction from its outline."""

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.linalg import lsqr
from scipy.special import ndtri

from tllm.ops.align.preferences.orders import Counts, Floats
from tllm.ops.align.preferences.probit import Probit, both_below

_EDGE = 0.9999


def _correlations(a: Floats, b: Floats, wanted: Floats, halvings: int) -> Floats:
    """The bivariate normal rises with its correlation, so bisection finds it."""
    middle, step = np.zeros_like(a), _EDGE / 2
    for _ in range(halvings):
        middle += np.where(both_below(a, b, middle) < wanted, step, -step)
        step /= 2
    return middle


def moments(counts: Counts) -> Probit:
    size, wins = counts.items, counts.wins + 0.5
    leads = ndtri(wins / (wins + wins.T))
    members = np.sort(counts.triples)
    codes, kinds = np.unique(np.ravel_multi_index(members.T, [size] * 3), return_inverse=True)
    sets, firsts = np.array(np.unravel_index(codes, [size] * 3)), np.full((3, len(codes)), 0.5)
    np.add.at(firsts, ((members == counts.triples[:, :1]).argmax(1), kinds), counts.of_triples)
    totals, (i, j, k) = firsts.sum(0), (np.roll(sets, -turn, 0).ravel() for turn in range(3))
    halvings = int(np.log2(totals.max()) / 2) + 8  # well past what the counts can tell
    cosines = _correlations(leads[i, j], leads[i, k], (firsts / totals).ravel(), halvings)
    # The law of sines: in each triangle, a side over the sine of the facing angle is constant.
    log_sines, sides = np.log1p(-(cosines**2)) / 2, np.minimum(j, k) * size + np.maximum(j, k)
    rows, trust = np.arange(len(sides)), np.tile(np.sqrt(totals / totals.mean()), 3)
    following = np.roll(rows, -len(codes))
    entries = (np.r_[trust, -trust], (np.r_[rows, rows], np.r_[sides, sides[following]]))
    system, ratios = (
        coo_matrix(entries, (len(rows), size**2)),
        trust * (log_sines - log_sines[following]),
    )
    spreads = np.triu(
        np.exp(lsqr(system.tocsr(), ratios, atol=1e-12, btol=1e-12)[0]).reshape(size, size), 1
    )
    spreads, centre = spreads + spreads.T, np.eye(size) - 1 / size
    values, vectors = np.linalg.eigh(-centre @ spreads**2 @ centre / 2)
    covariance = vectors * values.clip(1e-9 * values.max()) @ vectors.T
    return Probit((leads * spreads).mean(1), covariance).normalised()
