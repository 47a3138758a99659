"""Linear tests that give set values on some states, and stay below zero on all others."""

import torch
from torch import Tensor

from tllm.ops.core.models.devices import to_float64

_ROUNDS = 12
_ROWS = 16_384  # in float64 at a time
_RIDGE = 1e-3  # of the mean variance; large weights would magnify rounding errors


def _normal_equations(
    on: Tensor, targets: Tensor, off: Tensor, emphasis: float, ridge: float = _RIDGE
) -> tuple[Tensor, Tensor]:
    """The Gram matrix's Cholesky factor, and `on`'s part of the right-hand side."""
    weight = emphasis * len(off) / len(on)
    gram, wanted = to_float64(off.T @ off), []
    gram.diagonal().add_(ridge * len(off) * off.square().mean(1).median().item())
    for rows, goals in zip(on.split(_ROWS), targets.split(_ROWS), strict=True):
        rows = to_float64(rows)
        gram += weight * rows.T @ rows
        wanted.append(weight * rows.T @ to_float64(goals))
    return torch.linalg.cholesky(gram), torch.stack(wanted).sum(0)


def indicator(on: Tensor, off: Tensor, emphasis: float = 10) -> Tensor:
    """The row [d] that comes nearest to one on `on`, and to zero on `off`."""
    factor, wanted = _normal_equations(on, on.new_ones(len(on), 1), off, emphasis)
    row = torch.cholesky_solve(wanted, factor)[:, 0].float().to(on.device)
    return row / (on @ row).mean()


def separate(
    on: Tensor, targets: Tensor, off: Tensor, emphasis: float, ridge: float = _RIDGE
) -> Tensor:
    """Rows w [k, d] with on·w near `targets` [n, k], and off·w at or below -1 where it can be.

    Least squares on `on`, which weighs `emphasis` times as much in all, and a hinge on `off`.
    Each round only moves the goals of `off`, so one factorisation serves.
    """
    factor, wanted = _normal_equations(on, targets, off, emphasis, ridge)
    goals = torch.full((len(off), targets.shape[1]), -1.0, device=off.device)
    for _ in range(_ROUNDS):
        rows = (
            torch.cholesky_solve(wanted + to_float64(off.T @ goals), factor).float().to(off.device)
        )
        scores = off @ rows
        # A state on the wrong side is pushed harder each round, and one far below is let be.
        goals = torch.where(scores < -1, scores, goals.clamp(max=-1) - 3 * (scores + 0.6).relu())
    return rows.T
