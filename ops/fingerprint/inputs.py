"""Secret queries: random strings to choose among, or images found by gradient descent."""

import random
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import progress
from tllm.ops.core.text.seed_prompts import LISTS, REQUESTS, TEXT_STARTS
from tllm.ops.fingerprint import verifiers
from tllm.ops.fingerprint.probes import ModelProbe
from tllm.ops.fingerprint.settings import FingerprintSettings

_COMMON = """the of and to in a is that for it as was with be by on not he I this are or his from at
which but have an had they you"""
NEXT_WORDS = _COMMON.split()
_WORDS_A_QUERY = 4
_NUMBERS_AT_ONCE = 2**19  # of pixels, while gradients are kept


def strings(count: int, corpus: Sequence[str], chance: random.Random) -> list[str]:
    """Words in a random order, which no training data settles the answer to."""
    text = " ".join(corpus or (*TEXT_STARTS, *REQUESTS, *LISTS))
    words = sorted(set(re.findall(r"[^\W\d_]{1,12}", text)))
    if len(words) < 50:
        raise InputError(f"--corpus has only {len(words)} different words. Give at least 50.")
    found: dict[str, None] = {}
    while len(found) < count:
        found[" ".join(chance.choices(words, k=_WORDS_A_QUERY))] = None
    return list(found)


def in_bytes(images: Tensor) -> Tensor:
    """What survives being saved as a picture."""
    return (images * 255).round().to(torch.uint8)


def random_images(count: int, shape: Sequence[int], chance: random.Random) -> Tensor:
    """Smooth noise, which outlasts resizing."""
    noise = torch.Generator().manual_seed(chance.getrandbits(63))
    coarse = torch.rand(count, shape[0], 8, 8, generator=noise)
    return in_bytes(interpolate(coarse, tuple(shape[1:]), mode="bilinear")) / 255


def optimised_images(
    images: Tensor,
    positives: Sequence[ModelProbe[Any]],
    negatives: Sequence[ModelProbe[Any]],
    settings: FingerprintSettings,
    chance: random.Random,
) -> Tensor:
    """Train the pixels with their verifiers, on one random model from each side a step."""
    images, width = images.clone(), positives[0].scores(images[:1]).shape[1]
    weights = verifiers.untrained(settings.method, len(images), width, chance.getrandbits(32))
    tuned = [tensor.requires_grad_() for tensor in (images, *weights.values())]
    optimiser = torch.optim.Adam(tuned, verifiers.RATE)
    with progress("Optimising images", settings.steps) as advance:
        for _ in range(settings.steps):
            trio = positives[0], chance.choice(positives[1:] or positives), chance.choice(negatives)
            optimiser.zero_grad()
            _backward(images, trio, weights)
            optimiser.step()
            images.data.clamp_(0, 1)
            advance(1)
    return in_bytes(images.detach()) / 255


def _backward(images: Tensor, trio: Sequence[ModelProbe[Any]], weights: verifiers.Weights) -> None:
    """A large job's scores are made again a batch at a time, which bounds the memory."""
    size = max(_NUMBERS_AT_ONCE // images[0].numel(), 1)
    with torch.set_grad_enabled(whole := len(images) <= size):
        scores = torch.stack([probe.scores(images) for probe in trio])
    with torch.enable_grad():
        found = verifiers.logits(weights, scores.requires_grad_())
        verifiers.losses(*found.split(1)).sum().backward()
        if whole or scores.grad is None:
            return
        for probe, pulls in zip(trio, scores.grad, strict=True):
            for part, pull in zip(images.split(size), pulls.split(size), strict=True):
                probe.scores(part).backward(pull)
