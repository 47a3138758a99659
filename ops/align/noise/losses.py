"""CoIPO's losses. Each tensor is log-probabilities at a target: [tokens, vocabulary]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tllm.ops.align.noise.settings import NoiseSettings

_RELEASED_SCALE = 1000


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first ‖ second) at each token."""
    return (first.exp() * (first - second)).sum(-1)


def surprise(found: Tensor, labels: Sequence[int]) -> Tensor:
    return -found[range(len(labels)), list(labels)]


def published(clean: Tensor, noisy: Tensor, other: Tensor) -> Tensor:
    """Inverse DPO, at each token. It has no lower bound."""
    return divergence(noisy, clean) - divergence(noisy, other)


def token_losses(found: Sequence[Tensor], labels: Sequence[int], settings: NoiseSettings) -> Tensor:
    """`found` follows the clean prompt, then the noisy and unrelated ones that the loss has."""
    if settings.loss == "published":
        return published(*found)
    loss = sum((surprise(x, labels) for x in found[1:2]), surprise(found[0], labels))
    if settings.loss in {"consistency", "bounded"}:
        loss = loss + settings.mu * divergence(found[1], found[0])
    if settings.loss == "bounded":
        # The cap is on the whole target. After any prompt a label ends the same way, and pushing
        # those tokens apart too would fight the cross-entropy.
        apart = divergence(found[1], found[2])
        loss = loss - settings.mu * apart.sum().clamp(max=settings.cap) / len(apart)
    return loss


def released(found: Sequence[Tensor], labels: Sequence[Sequence[int]]) -> Tensor:
    """The authors' code, for two rows: clean, noisy, clean, noisy.

    Targets of unequal length are compared over the shorter, and the cap acts on each pair.
    """

    def apart(clean: int, noisy: int) -> Tensor:
        shared = min(len(found[clean]), len(found[noisy]))
        return divergence(found[clean][:shared], found[noisy][:shared]).mean()

    gap = apart(0, 1) - apart(2, 1) + apart(2, 3) - apart(0, 3)
    contrast = _RELEASED_SCALE * gap.clamp(max=0).exp()
    fit = 2 * torch.cat([surprise(x, y) for x, y in zip(found, labels, strict=True)]).mean()
    return fit + contrast * (fit / contrast.clamp(min=1e-30)).detach().clamp(max=1)
