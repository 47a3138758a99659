"""Confusion, accuracy, and how well questions are answered."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from tllm.ops.core.lifecycle.plots import png
from tllm.ops.core.uncertainty import Estimate, Estimates, mean_of

_NUMBERED = 15


def confusion(truths: Tensor, chosen: Tensor) -> Tensor:
    """Rows are the true attributes. A missed one counts for each that its image wrongly got."""
    missed, wrong = (truths & ~chosen).long(), (chosen & ~truths).long()
    return (truths & chosen).sum(0).diag() + missed.T @ wrong


def accuracies(truths: Tensor, chosen: Tensor, *, several: bool) -> Estimates:
    """Balanced accuracy is the mean recall of the attributes that occur.

    With `several` a row, their absences are recalled too, or choosing all would be perfect.
    """
    total, plain = len(truths), (truths == chosen).all(1).double().mean().item()
    if several:
        truths, chosen = (
            torch.cat([x, ~x], 1)[:, truths.any(0).repeat(2)] for x in (truths, chosen)
        )
    sizes = truths.sum(0)
    recalls = ((truths & chosen).sum(0).double() / sizes)[sizes > 0]
    error = float((recalls * (1 - recalls) / sizes[sizes > 0]).sum().sqrt()) / len(recalls)
    return {
        "accuracy": Estimate(plain, total, math.sqrt(plain * (1 - plain) / total)),
        "balanced_accuracy": Estimate(float(recalls.mean()), total, error),
    }


def words(answer: str) -> list[str]:
    """Case, punctuation and articles do not count."""
    found = re.findall(r"\w+", answer.casefold())
    return [word for word in found if word not in {"a", "an", "the"}] or found


def answer_scores(expected: Sequence[str], given: Sequence[str]) -> Estimates:
    """Exact match, and the F1 of the words."""
    pairs = [(words(a), words(b)) for a, b in zip(expected, given, strict=True)]
    overlaps = [2 * (Counter(a) & Counter(b)).total() / (len(a + b) or 1) for a, b in pairs]
    return {"answer_accuracy": mean_of([a == b for a, b in pairs]), "answer_f1": mean_of(overlaps)}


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
