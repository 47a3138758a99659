"""On public proxy data: gradient norms, the error-minimising clipping bound, and class weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tllm.ops.core.passages import sample
from tllm.ops.core.progress import log
from tllm.ops.dp_tune.data import Unit
from tllm.ops.dp_tune.learner import Learner
from tllm.ops.dp_tune.mechanism import clip_factors
from tllm.ops.dp_tune.settings import CLIP, Task

_HELD_NUMBERS = 2**28  # of gradients in memory at once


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


def study(
    learner: Learner, proxy: Sequence[Unit], task: Task, batch_size: int, noise_multiplier: float
) -> ProxyStudy:
    """Warm up on half of the rows, without noise, and measure on the others. Weights are restored.

    At the very start, a classifier's gradients all have the same norm.
    """
    log.info("Measuring gradients on the proxy data.")
    rows, steps = {"causal": (96, 3), "classifier": (2048, 20)}[task]
    units = sample(proxy, rows)
    learner.load(units)
    measured = sample(range(1, len(units), 2), max(_HELD_NUMBERS // learner.size, 2))
    start = [weight.clone() for weight in learner.weights]
    adam = torch.optim.Adam(learner.weights, learner.default_rate(2 * steps))
    for _ in range(steps):
        total = learner.clipped_sum(range(0, len(units), 2), clip_factors(CLIP))
        for weight, part in zip(learner.weights, learner.unflatten(total), strict=True):
            weight.grad = part
        adam.step()
    adam.zero_grad()
    owners, parts = zip(
        *((which, g.cpu()) for which, g in learner.gradients(measured)), strict=True
    )
    torch._foreach_copy_(learner.weights, start)
    gradients = torch.cat(parts).nan_to_num_(0, 0, 0)
    gram = gradients @ gradients.T
    clip = best_bound(gram, batch_size, noise_multiplier**2 * learner.size)
    norms = gram.diagonal().sqrt().tolist()
    kept: dict[str, list[float]] = {}
    for index, norm in zip((index for which in owners for index in which), norms, strict=True):
        if label := units[index][0].label:
            kept.setdefault(label, []).append(clip / max(norm, clip))
    return ProxyStudy(clip, norms, {label: sum(w) / len(w) for label, w in sorted(kept.items())})
