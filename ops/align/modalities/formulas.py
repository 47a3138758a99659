"""Divergences, the contrastive loss and recall, on sets of unit vectors [n, d]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

_BLOCK = 2048  # so that no more than 16 MiB of kernel values exist at once, without gradients


def log_mean_kernel(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    """Of the Gaussian kernel over all pairs. Logarithms keep a small sigma from underflowing."""

    def block(a: Tensor, b: Tensor) -> Tensor:
        squares = torch.addmm(a.square().sum(1)[:, None] + b.square().sum(1), a, b.T, alpha=-2)
        return (squares / (-2 * sigma**2)).logsumexp((0, 1))

    # One buffer, since thousands of small results among the large blocks would fragment the heap.
    pairs = [(a, b) for a in x.split(_BLOCK) for b in y.split(_BLOCK)]
    parts = x.new_empty(len(pairs))
    for index, pair in enumerate(pairs):
        parts[index] = block(*pair)
    return parts.logsumexp(0) - math.log(len(x) * len(y))


def _kernel_terms(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    return torch.stack([log_mean_kernel(a, b, sigma) for a, b in ((x, x), (y, y), (x, y))])


def cs_divergence(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    terms = _kernel_terms(x, y, sigma)
    return terms[0] + terms[1] - 2 * terms[2]


def mmd(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    """Squared maximum mean discrepancy."""
    terms = _kernel_terms(x, y, sigma).exp()
    return terms[0] + terms[1] - 2 * terms[2]


def info_nce(x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    logits, own = scale * x @ y.T, torch.arange(len(x), device=x.device)
    return (cross_entropy(logits, own) + cross_entropy(logits.T, own)) / 2


def gap(x: Tensor, y: Tensor) -> float:
    return float((x.mean(0) - y.mean(0)).norm())


def ranks(images: Tensor, texts: Tensor, owners: Sequence[int]) -> Tensor:
    """For each text, the place of its own image among all, from 1. Ties count against it."""
    found = []
    for part, own in zip(texts.split(256), torch.tensor(owners).split(256), strict=True):
        scores = part @ images.T
        found.append((scores >= scores.gather(1, own[:, None].to(scores.device))).sum(1))
    return torch.cat(found)
