"""Linear tests that give set values on some states, and stay below zero on all others."""

import torch
from torch import Tensor

_ROUNDS = 12
_RIDGE = 1e-3  # of the mean variance; large weights would magnify rounding errors


def _normal_equations(
    on: Tensor, targets: Tensor, off: Tensor, emphasis: float
) -> tuple[Tensor, Tensor]:
    """The Gram matrix's Cholesky factor, and `on`'s part of the right-hand side."""
    weight = emphasis * len(off) / len(on)
    gram = weight * on.T.double() @ on.double() + (off.T @ off).double()
    gram.diagonal().add_(_RIDGE * len(off) * off.square().mean(1).median())
    return torch.linalg.cholesky(gram), weight * on.T.double() @ targets.double()


def indicator(on: Tensor, off: Tensor, emphasis: float = 10) -> Tensor:
    """The row [d] that comes nearest to one on `on`, and to zero on `off`."""
    factor, wanted = _normal_equations(on, torch.ones(len(on), 1), off, emphasis)
    row = torch.cholesky_solve(wanted, factor)[:, 0].float()
    return row / (on @ row).mean()


def separate(on: Tensor, targets: Tensor, off: Tensor, emphasis: float) -> Tensor:
    """Rows w [k, d] with on·w near `targets` [n, k], and off·w at or below -1 where it can be.

    Least squares on `on`, which weighs `emphasis` times as much in all, and a hinge on `off`.
    Each round only moves the goals of `off`, so one factorisation serves.
    """
    factor, wanted = _normal_equations(on, targets, off, emphasis)
    goals = torch.full((len(off), targets.shape[1]), -1.0, device=off.device)
    for _ in range(_ROUNDS):
        rows = torch.cholesky_solve(wanted + (off.T @ goals).double(), factor).float()
        scores = off @ rows
        # A state on the wrong side is pushed harder each round, and one far below is let be.
        goals = torch.where(scores < -1, scores, goals.clamp(max=-1) - 3 * (scores + 0.6).relu())
    return rows.T
