"""On public data: gradient norms, the error-minimising clipping bound, and class weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import log
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.dp_tune.data import Unit
from tllm.ops.dp_tune.settings import CLIP, Task
from tllm.ops.dp_tune.sgd.mechanism import clip_factors
from tllm.ops.dp_tune.sgd.per_sample_model import PerSampleGradModel

_HELD_NUMBERS = 2**27  # of gradients in memory at once
_FEWEST_ROWS = 20


@dataclass(frozen=True)
class ProxyStudy:
    clip: float
    norms: list[float]
    class_weights: dict[str, float]


def best_bound(gram: Tensor, batch_size: float, noise_energy: float) -> float:
    """The C that minimises E‖Σ (g - clipped g)‖² + C²·noise_energy, where that is σ²d.

    `gram` holds the inner products of n gradients, which stand for a batch of `batch_size`.
    Between two sorted norms the error is a parabola, least at U·G / (U·U + σ²d).
    """
    count = len(gram)
    norms, order = gram.diagonal().double().sqrt().clamp(min=1e-30).sort(descending=True)
    pairs = batch_size * (batch_size - 1) / max(count * (count - 1), 1)
    weights = torch.full([count, count], pairs).double().fill_diagonal_(batch_size / count)
    products = gram[order][:, order].double() * weights

    def over_largest(matrix: Tensor) -> Tensor:
        return matrix.cumsum(0).cumsum(1).diagonal()

    gg, ug = over_largest(products), over_largest(products / norms)
    uu = over_largest(products / norms / norms[:, None]) + noise_energy
    below = torch.cat([norms[1:], norms.new_tensor([1e-6 * float(norms[-1])])])
    bounds = (ug / uu).clamp(below, norms)
    return float(bounds[(gg - 2 * bounds * ug + bounds**2 * uu).argmin()])


def is_drowned(batch_size: float, noise_energy: float) -> bool:
    """Whether the best bound is under 1% of the mean norm on any data, so that all are clipped.

    U·G is at most B² times that mean.
    """
    return batch_size**2 < 0.01 * noise_energy


def _warm_up(
    private_model: PerSampleGradModel, units: range, plan: TrainPlan, noise: float, steps: int
) -> None:
    """Imitate half of the run. Each of these steps stands for several, and their summed noise."""
    several, seeded = plan.steps / 2 / steps, torch.Generator().manual_seed(0)
    adam = torch.optim.Adam(
        private_model.weights, private_model.default_rate(plan.steps) * several**0.5
    )
    for _ in range(steps):
        mean = private_model.clipped_sum(units, clip_factors(CLIP)).cpu() / len(units)
        total = several * plan.batch_size * mean
        total += noise * several**0.5 * torch.randn(len(mean), generator=seeded)
        for weight, part in zip(private_model.weights, private_model.unflatten(total), strict=True):
            weight.grad = part
        adam.step()
    adam.zero_grad()


def study(
    private_model: PerSampleGradModel,
    proxy: Sequence[Unit],
    task: Task,
    plan: TrainPlan,
    noise_multiplier: float,
) -> ProxyStudy:
    """Train the learner on half of the rows, and measure on the others.

    At the very start, a classifier's gradients all have the same norm.
    """
    log.info("Measuring gradients on public data, to choose the clipping bound.")
    rows, steps = {"causal": (96, 3), "classifier": (2048, 20)}[task]
    if len(units := subsample(proxy, rows)) < _FEWEST_ROWS:
        raise InputError(f"--proxy needs at least {_FEWEST_ROWS} rows, and does better with 100.")
    private_model.load(units)
    _warm_up(private_model, range(0, len(units), 2), plan, noise_multiplier, steps)
    measured = subsample(range(1, len(units), 2), max(_HELD_NUMBERS // private_model.size, 2))
    owners, parts = zip(
        *((which, g.cpu()) for which, g in private_model.gradients(measured)), strict=True
    )
    gradients = torch.cat(parts).nan_to_num_(0, 0, 0)
    gram = gradients @ gradients.T
    clip = best_bound(gram, plan.batch_size, noise_multiplier**2 * private_model.size)
    norms = gram.diagonal().sqrt().tolist()
    kept: dict[str, list[float]] = {}
    for index, norm in zip((index for which in owners for index in which), norms, strict=True):
        if label := units[index][0].label:
            kept.setdefault(label, []).append(clip / max(norm, clip))
    return ProxyStudy(clip, norms, {label: sum(w) / len(w) for label, w in sorted(kept.items())})
