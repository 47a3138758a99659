"""Linear tests, each of which tells one thing's states from all others: an exemplar SVM."""

import torch
from torch import Tensor, nn

from tllm.ops.core.models.matmul import linear
from tllm.ops.core.progress import progress
from tllm.ops.edit.bank.states import NOBODY, States
from tllm.ops.edit.placement import in_float64

_AT_ONCE = 256
_RIVALS, _ROUNDS = 12, 2  # the nearest rows are added to a test's rivals, and it is fitted again
_SLACK = 0.03
_BIAS = 10.0  # added to the kernel, so that a bias costs next to nothing
_NEWTON_STEPS = 6
_RAMP = 0.2  # the share of the way from a test's rivals to its own states over which it opens
_RIDGE = 0.02  # of the typical variance; large weights would magnify rounding errors
_SPREAD = 0.2  # the weight of all variation, beside that which context causes


@in_float64
def _fit_one(gram: Tensor, mean: Tensor) -> Tensor:
    gram.diagonal().add_(_RIDGE * (gram.diagonal() - mean.square()).median())
    row: Tensor = torch.linalg.solve(gram, mean)
    return row / (row @ mean)


def unit_row(text: Tensor, *, has_bias: bool) -> Tensor:
    """A row [d + 1] that reads one. With no bias, the states' mean direction must stand in."""
    if has_bias:
        return nn.functional.pad(text.new_zeros(text.shape[1]), (0, 1), value=1)
    return nn.functional.pad(_fit_one(text.T @ text / len(text), text.mean(0)), (0, 1))


@in_float64
def _whitener(covariance: Tensor) -> Tensor:
    ridge = _RIDGE * covariance.diagonal().median() + 1e-9
    values, vectors = torch.linalg.eigh(covariance)
    found: Tensor = (vectors * (values.clamp(min=0) + ridge).rsqrt()).T.contiguous()
    return found


@in_float64
def _dual(kernel: Tensor, own: int) -> Tensor:
    """Least squares with a hinge: at least 1 on the first `own` points, at most 0 on the rest.

    The point after them has no slack. Returns the points' weights, which sum to the bias.
    """
    size = kernel.shape[1]
    goals = (torch.arange(size, device=kernel.device) < own).to(kernel)
    slack = torch.where(torch.arange(size, device=kernel.device) == own, 1e-4, _SLACK)
    kernel, active = kernel + _BIAS, torch.ones_like(kernel[:, 0])
    for _ in range(_NEWTON_STEPS):
        matrix = kernel * active[:, :, None] * active[:, None] + torch.diag(slack)
        weights: Tensor = torch.linalg.solve(matrix, goals * active)
        gaps = goals - (kernel @ weights[:, :, None])[:, :, 0]
        active = (gaps * (2 * goals - 1) > 0).to(kernel)
        active[:, own] = 1
    return weights


class Detectors:
    """Works where the noise of context is white, so that a wide margin is a reliable one."""

    def __init__(self, one: Tensor, usual: Tensor, varied: Tensor | None) -> None:
        """`usual` states [n, d] set the centre. `varied` [n, p, d] are things in p contexts."""
        self.one, usual = one, self._level(usual, one)
        self._centre, covariance = usual.mean(0), torch.cov(usual.T)
        if varied is not None:
            varied = self._level(varied, one)
            noise = (varied - varied.mean(1, keepdim=True)).flatten(0, 1)
            covariance = _SPREAD * covariance + noise.T @ noise / len(noise)
        self._whitener = _whitener(covariance)

    @staticmethod
    def _level(states: Tensor, one: Tensor) -> Tensor:
        """Scaled so that `one` reads exactly one, which changes the sign of no test."""
        return states / (states @ one[:-1] + one[-1]).clamp(min=0.1)[..., None]

    def _whitened(self, states: Tensor) -> Tensor:
        return linear(self._level(states, self.one) - self._centre, self._whitener)

    def fit(
        self,
        own: Tensor,
        tails: Tensor,
        others: States,
        likeness: float,
        half_open: float,
        task: str,
    ) -> Tensor:
        """Rows [n, d + 1] that read over ½ on `own` [n, p, d], and under -½ on `others`.

        A state with only the share `likeness` of what marks a gate's own counts as a rival too.
        A row reads zero `half_open` of the way from its rivals to its own states.
        Unowned rows that end in a gate's `tails` are no rivals: they mention the same thing.
        """
        pool = torch.cat([self._whitened(rows) for rows in others.rows.split(8192)])
        found = []
        with progress(task, len(own)) as advance:
            for gates in torch.arange(len(own)).split(_AT_ONCE):
                points = self._whitened(own[gates])
                found.append(self._fit(points, gates, tails[gates], pool, others, likeness))
                advance(len(gates))
        rows, bias = map(torch.cat, zip(*found, strict=True))
        rows = rows @ self._whitener
        bias = bias - rows @ self._centre - half_open
        return (nn.functional.pad(rows, (0, 1)) + bias[:, None] * self.one) / _RAMP

    @staticmethod
    def _fit(
        own: Tensor, gates: Tensor, tails: Tensor, pool: Tensor, others: States, likeness: float
    ) -> tuple[Tensor, Tensor]:
        mean, count = own.mean(1, keepdim=True), own.shape[1]
        points, rows = torch.cat([own, likeness * mean], 1), mean[:, 0]
        scale = mean.norm(dim=2, keepdim=True).clamp(min=1e-6)
        for _ in range(_ROUNDS):
            nearest = (
                linear(rows.contiguous(), pool).topk(min(4 * _RIVALS, len(pool))).indices.cpu()
            )
            owners = others.owners[nearest]
            mentions = ((others.tails[nearest] == tails[:, None]) | (tails[:, None] < 0)).all(2)
            spared = torch.where(owners == NOBODY, mentions, owners == gates[:, None])
            first = spared.byte().argsort(dim=1, stable=True)[:, :_RIVALS]
            # The centre stands in where there are too few rivals.
            rivals = pool[nearest.gather(1, first)] * ~spared.gather(1, first)[..., None].to(
                pool.device
            )
            points = torch.cat([points, rivals], 1)
            offsets = (points - mean) / scale
            rows = (_dual(offsets @ offsets.mT, count)[:, None] @ offsets)[:, 0]
        # From the mean of the gate's own states down to its likeness is one step. Where rivals
        # are closer than that, the step ends at the nearest that can be told apart.
        scores = ((points - mean) * rows[:, None]).sum(2)
        step = torch.minimum(-scores[:, count], scale[:, 0, 0]).clamp(min=1e-6)
        rows = rows / step[:, None]
        return rows, 1 - (rows * mean[:, 0]).sum(1)
