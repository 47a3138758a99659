"""Confusion and accuracy."""

import math
from collections.abc import Sequence
from itertools import product

from torch import Tensor

from tllm.ops.core.lifecycle.plots import png
from tllm.ops.core.uncertainty import Estimate, Estimates

_NUMBERED = 15


def confusion(truths: Tensor, guesses: Tensor, count: int) -> Tensor:
    """Rows are the true attributes."""
    return (truths * count + guesses).bincount(minlength=count**2).view(count, count)


def accuracies(matrix: Tensor) -> Estimates:
    """Balanced accuracy is the mean recall of the attributes that occur."""
    total, sizes = int(matrix.sum()), matrix.sum(1)
    plain, recalls = int(matrix.trace()) / total, (matrix.diag().double() / sizes)[sizes > 0]
    error = float((recalls * (1 - recalls) / sizes[sizes > 0]).sum().sqrt()) / len(recalls)
    return {
        "accuracy": Estimate(plain, total, math.sqrt(plain * (1 - plain) / total)),
        "balanced_accuracy": Estimate(float(recalls.mean()), total, error),
    }


def draw(matrix: Tensor, names: Sequence[str]) -> bytes:
    from matplotlib.figure import Figure

    side = max(5, len(names) / 3)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes, shares = figure.subplots(), matrix / matrix.sum(1, keepdim=True).clamp(min=1)
    figure.colorbar(
        axes.imshow(shares.numpy(), vmin=0, vmax=1, cmap="Blues"), label="share of the row"
    )
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    for a, b in product(range(len(names) * (len(names) <= _NUMBERED)), repeat=2):
        colour = "white" if shares[a, b] > 0.6 else "black"
        axes.text(b, a, str(int(matrix[a, b])), ha="center", va="center", color=colour)
    return png(figure, "tllm align attributes")
