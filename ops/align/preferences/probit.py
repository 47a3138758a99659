"""The correlated probit: its probabilities, and maximum likelihood with exact gradients."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr, ndtr

from tllm.ops.align.preferences.orders import Counts, Floats, Ints

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)
_CHUNK = 2**13  # orders at a time, which keeps their quadrature in the processor's cache
_LEAST, _EDGE, _JITTER = 1e-12, 1 - 1e-7, 1e-7
_MANY_ORDERS = 50_000


def _density(x: Floats) -> Floats:
    found: Floats = np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
    return found


def both_below(a: Floats, b: Floats, r: Floats) -> Floats:
    """The bivariate normal distribution function, by quadrature over the angle up to arcsin r.

    The variable is the tangent of half the angle, which gives each sine by a cheap division.
    """
    found: Floats = ndtr(a) * ndtr(b)
    for start in range(0, len(r), _CHUNK):
        part = slice(start, start + _CHUNK)
        ends, x, y = r[part] / (1 + np.sqrt(1 - r[part] ** 2)), a[part], b[part]
        tangents = np.outer((_NODES + 1) / 2, ends)
        slopes = 2 / (1 + tangents**2)
        sines = tangents * slopes
        heights = np.exp((x * y * sines - (x**2 + y**2) / 2) / (1 - sines**2))
        found[part] += _WEIGHTS @ (slopes * heights) * ends / (4 * np.pi)
    return found


def squared_gaps(covariance: Floats) -> Floats:
    """The variance of each difference of two utilities. Choices depend on nothing else of Σ."""
    variances = covariance.diagonal()
    gaps: Floats = np.maximum(variances[:, None] + variances - 2 * covariance, _LEAST)
    return gaps


@dataclass(frozen=True)
class Probit:
    means: Floats
    covariance: Floats

    def normalised(self) -> "Probit":
        """Centred, with trace n. A shift or a scale changes no choice."""
        centre = np.eye(len(self.means)) - 1 / len(self.means)
        centred = centre @ self.covariance @ centre
        scale = len(centre) / centred.trace()
        return Probit(np.sqrt(scale) * centre @ self.means, scale * centred)

    @property
    def correlation(self) -> Floats:
        spreads = np.sqrt(self.covariance.diagonal().clip(_LEAST))
        found: Floats = self.covariance / np.outer(spreads, spreads)
        return found

    def arguments(self, triples: Ints) -> tuple[Floats, ...]:
        """Of the bivariate normal for i > j > k, and the two spreads."""
        (i, j, k), gaps = triples.T, squared_gaps(self.covariance)
        upper, lower = gaps[i, j], gaps[j, k]
        first, second = np.sqrt(upper), np.sqrt(lower)
        r = ((gaps[i, k] - upper - lower) / (2 * first * second)).clip(-_EDGE, _EDGE)
        a, b = (self.means[i] - self.means[j]) / first, (self.means[j] - self.means[k]) / second
        return a, b, r, first, second

    def log_probabilities(self, orders: Ints) -> Floats:
        """Of ordered triples, or of ordered pairs."""
        if orders.shape[1] == 3:
            logs: Floats = np.log(both_below(*self.arguments(orders)[:3]).clip(0) + _LEAST)
            return logs
        i, j = orders.T
        found: Floats = log_ndtr(
            (self.means[i] - self.means[j]) / np.sqrt(squared_gaps(self.covariance)[i, j])
        )
        return found


def log_likelihood(model: Probit, counts: Counts) -> tuple[float, Floats, Floats]:
    """With its gradients in the means and in the covariance."""
    size = counts.items
    leads, gaps = np.zeros((2, size * size))  # slopes in μi - μj, and in the squared gaps

    def add(total: Floats, i: Ints, j: Ints, slopes: Floats) -> None:
        total += np.bincount(i * size + j, slopes, size * size)

    (i, j, k), (a, b, r, first, second) = counts.triples.T, model.arguments(counts.triples)
    chances = both_below(a, b, r).clip(0) + _LEAST
    value, pull, root = (
        counts.of_triples @ np.log(chances),
        counts.of_triples / chances,
        np.sqrt(1 - r**2),
    )
    rest = (b - r * a) / root
    in_a, in_b = pull * _density(a) * ndtr(rest), pull * _density(b) * ndtr((a - r * b) / root)
    in_r = pull * _density(a) * _density(rest) / root
    across = in_r / (2 * first * second)
    add(gaps, i, k, across)
    for x, y, slope, z, spread in ((i, j, in_a, a, first), (j, k, in_b, b, second)):
        add(leads, x, y, slope / spread)
        add(gaps, x, y, -(slope * z + in_r * r) / (2 * spread**2) - across)
    (i, j), logs = counts.pairs.T, model.log_probabilities(counts.pairs)
    spread = np.sqrt(squared_gaps(model.covariance)[i, j])
    z = (model.means[i] - model.means[j]) / spread
    slope = counts.of_pairs * np.exp(-(z**2) / 2 - logs) / np.sqrt(2 * np.pi)
    add(leads, i, j, slope / spread)
    add(gaps, i, j, -slope * z / (2 * spread**2))
    leads, gaps = leads.reshape(size, size), gaps.reshape(size, size)
    gaps = gaps + gaps.T
    return value + counts.of_pairs @ logs, leads.sum(1) - leads.sum(0), np.diag(gaps.sum(1)) - gaps


class Likelihood:
    """Σ = FFᵀ + diag(s²). F has `rank` columns; with None it is square, and there is no s.

    A unit normal prior around independence keeps items that always win finite. Each fit starts
    from the first one's answer.
    """

    def __init__(self, items: int, rank: int | None, *, equal_spreads: bool = False) -> None:
        self._items, self._fixed = items, equal_spreads
        nudge = 0.1 * np.random.default_rng(0).normal(size=(items, rank or 0))  # F = 0 is a saddle
        factors = np.eye(items) if rank is None else np.zeros_like(nudge)
        self._prior = np.concatenate(
            [np.zeros(items), np.full(items, float(rank is not None)), factors.ravel()]
        )
        self._start, self._fitted = self._prior.copy(), False
        self._start[len(self._start) - nudge.size :] += nudge.ravel()

    def _parts(self, flat: Floats) -> tuple[Probit, Floats, Floats]:
        means, spreads, rest = np.split(flat, [self._items, 2 * self._items])
        factors = rest.reshape(self._items, len(rest) // self._items)
        return Probit(means, factors @ factors.T + np.diag(spreads**2 + _JITTER)), spreads, factors

    def __call__(self, counts: Counts) -> Probit:
        scale = self._items / counts.total  # so that a step of one has a sensible length

        def loss(flat: Floats) -> tuple[float, Floats]:
            (model, spreads, factors), away = self._parts(flat), flat - self._prior
            value, in_means, in_covariance = log_likelihood(model, counts)
            in_spreads = 2 * spreads * in_covariance.diagonal() * (not self._fixed)
            slopes = np.concatenate([in_means, in_spreads, (2 * in_covariance @ factors).ravel()])
            return scale * (away @ away / 2 - value), scale * (away - slopes)

        # With many orders, sampling error dwarfs what the last iterations would add.
        enough = 1e-7 if len(counts.triples) > _MANY_ORDERS else 1e-13
        limits = {"maxiter": 500, "ftol": enough, "gtol": 1e-9}
        found = minimize(loss, self._start, jac=True, method="L-BFGS-B", options=limits).x
        self._start, self._fitted = self._start if self._fitted else found, True
        return self._parts(found)[0].normalised()
