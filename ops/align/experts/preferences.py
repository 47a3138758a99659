"""Preferences as points of a simplex, and measures of a front over them. No torch here."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, combinations_with_replacement

from tllm.ops.core.data.mixture_weights import normalised

Preference = tuple[float, ...]  # a weight for each objective; they sum to 1


def grid(count: int, parts: int) -> list[Preference]:
    """Every preference whose weights are multiples of 1 / parts."""
    draws = map(Counter, combinations_with_replacement(range(count), parts))
    return [tuple(draw[index] / parts for index in range(count)) for draw in draws]


def between(count: int) -> list[Preference]:
    """The midpoint of each pair of objectives, and the centre."""
    groups = dict.fromkeys([*combinations(range(count), 2), tuple(range(count))])
    return [normalised([index in group for index in range(count)]) for group in groups]


def router_points(count: int) -> list[Preference]:
    return grid(2, 4)[1:-1] if count == 2 else between(count)


def route(stored: Sequence[Preference], wanted: Preference) -> list[float]:
    """Shares of the nearest stored preferences that average to the wanted one.

    The nearest few need not enclose it, so this is a linear programme, which is our addition.
    """
    if wanted in stored:
        return [float(index == stored.index(wanted)) for index in range(len(stored))]
    import numpy as np
    from scipy.optimize import linprog

    points = np.array(stored)
    shares = linprog(((points - wanted) ** 2).sum(1), A_eq=points.T, b_eq=wanted).x
    return [float(share) if share > 1e-9 else 0.0 for share in shares]


def tchebycheff(preference: Preference, scores: Sequence[float]) -> float:
    """The worst weighted shortfall from 1, each objective's own expert. Higher is better."""
    return min(w * (score - 1) for w, score in zip(preference, scores, strict=True) if w > 0)


def hypervolume(points: Sequence[Sequence[float]], reference: Sequence[float]) -> float:
    """The volume that the points dominate above the reference, slice by slice."""
    above = [p for p in points if all(x > r for x, r in zip(p, reference, strict=True))]
    if not above or not reference:
        return float(bool(above))
    above.sort(key=lambda point: -point[0])
    floors = [point[0] for point in above[1:]] + [reference[0]]
    return sum(
        (point[0] - floor) * hypervolume([p[1:] for p in above[:count]], reference[1:])
        for count, (point, floor) in enumerate(zip(above, floors, strict=True), 1)
        if point[0] > floor
    )
