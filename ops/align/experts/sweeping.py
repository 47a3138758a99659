"""Measure the front that each mixture reaches over a grid of preferences, and draw it."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from tllm.ops.align.experts.bundle import BundleManifest
from tllm.ops.align.experts.preferences import Preference, grid, hypervolume, tchebycheff
from tllm.ops.align.experts.scoring import Scale
from tllm.ops.align.experts.settings import Mixture
from tllm.ops.core.lifecycle.plots import png
from tllm.ops.core.progress import progress

_MARGIN = 0.1  # below the worst own expert, so that the front's ends add volume
Fronts = Mapping[Mixture, list[list[float]]]  # scores by preference, then by objective


def measure_fronts(
    scale: Scale,
    description: BundleManifest,
    points: Sequence[Preference],
    mixtures: Sequence[Mixture],
) -> Fronts:
    fronts: dict[Mixture, list[list[float]]] = {mixture: [] for mixture in mixtures}
    with progress("Sweeping", len(points)) as advance:
        for point in points:
            for mixture, front in fronts.items():
                front.append(scale(description.blends(point, mixture)))
            advance(1)
    return fronts


def _following(points: Sequence[Preference], front: list[list[float]]) -> float | None:
    """The lowest rank correlation between an objective's weight and its score."""
    pairs = list(zip(np.array(points).T, np.array(front).T, strict=True))
    if any(np.ptp(scores) == 0 for _, scores in pairs):
        return None
    return min(float(spearmanr(weights, scores).statistic) for weights, scores in pairs)


def summarise(points: Sequence[Preference], fronts: Fronts) -> dict[str, Any]:
    first = next(iter(fronts.values()))
    corners = [first[points.index(corner)] for corner in grid(len(points[0]), 1)]
    reference = (np.min(corners, 0) - _MARGIN).tolist()
    table = [
        {
            "mixture": mixture,
            "hypervolume": hypervolume(front, reference),
            "spearman": _following(points, front),
            "tchebycheff": fmean(map(tchebycheff, points, front)),
        }
        for mixture, front in fronts.items()
    ]
    rows = [
        {"preference": point} | {mixture: front[index] for mixture, front in fronts.items()}
        for index, point in enumerate(points)
    ]
    return {"table": table, "reference": reference, "scores": rows}


def draw(
    names: Sequence[str], fronts: Fronts, table: Sequence[dict[str, Any]], writer: str
) -> bytes:
    from matplotlib.figure import Figure

    pairs = list(combinations(range(len(names)), 2))[:6]
    figure = Figure(figsize=(5 * len(pairs), 4.6), layout="constrained")
    for axes, (a, b) in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
        for front, row, mark in zip(fronts.values(), table, "os^x", strict=False):
            label = f"{row['mixture']} (hypervolume {row['hypervolume']:.3f})"
            axes.plot(*np.array(front)[:, [a, b]].T, mark + "-" * (len(names) == 2), label=label)
        axes.set(xlabel=f"{names[a]} (base 0, own expert 1)", ylabel=names[b])
    figure.axes[0].legend(fontsize="small")
    return png(figure, writer)
