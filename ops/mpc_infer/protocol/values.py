"""What the three processes hold of a secret number. Words are int64, and wrap modulo 2⁶⁴."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Secret:
    """One party's additive share. The two add up to value · 2^fraction, modulo 2^ring."""

    words: Tensor
    fraction: int
    ring: int = 64

    def map(self, linear: Linear) -> "Secret":
        return Secret(linear(self.words), self.fraction, self.ring)

    def __getitem__(self, index: Any) -> "Secret":
        return self.map(lambda words: words[index])

    def __add__(self, other: "Secret") -> "Secret":
        fraction = max(self.fraction, other.fraction)
        a, b = self.raised(fraction), other.raised(fraction)
        return Secret(a.words + b.words, fraction, min(a.ring, b.ring))

    def __sub__(self, other: "Secret") -> "Secret":
        return self + other.map(torch.neg)

    def raised(self, fraction: int) -> "Secret":
        """The same value with more fraction bits."""
        if not (more := fraction - self.fraction):
            return self
        return Secret(self.words * (1 << more), fraction, min(self.ring + more, 64))

    def total(self) -> "Secret":
        return self.map(lambda words: words.sum(-1, keepdim=True))

    def modulo(self, ring: int) -> "Secret":
        return Secret(self.words, self.fraction, min(ring, self.ring))


def join(*parts: Secret) -> Secret:
    """Side by side, along the last axis."""
    words = torch.cat([part.raised(parts[0].fraction).words for part in parts], -1)
    return Secret(words, parts[0].fraction, min(part.ring for part in parts))


def pick(variants: Tensor, choice: Tensor | None) -> Tensor:
    return variants[0] if choice is None else torch.where(choice, variants[1], variants[0])


@dataclass(frozen=True)
class Masked:
    """A value opened under the dealer's mask: public - mask, modulo 2^ring.

    Only `bits` bits were opened. For the value to hold in a larger ring, the mask depends on
    whether the sum wrapped, so there are two, and a public bit chooses. The dealer knows the masks,
    and each party has shares of them.
    """

    public: Tensor
    masks: Tensor  # [1 or 2, ...]
    choice: Tensor | None
    fraction: int
    bits: int
    ring: int = 64

    @property
    def mask(self) -> Tensor:
        return pick(self.masks, self.choice)

    def map(self, arrange: Linear) -> "Masked":
        """`arrange` must count axes from the end."""
        choice = None if self.choice is None else arrange(self.choice)
        return replace(self, public=arrange(self.public), masks=arrange(self.masks), choice=choice)

    def __sub__(self, other: "Masked") -> "Masked":
        """It needs no new opening, and holds in the opened bits alone."""
        masks, bits = self.masks[-1:] - other.masks[-1:], min(self.bits, other.bits)
        return Masked(self.public - other.public, masks, None, self.fraction, bits, bits)

    def followed_by(self, other: "Masked") -> "Masked":
        """More rows, for values with one mask."""
        public, masks = (self.public, other.public), (self.masks, other.masks)
        return replace(self, public=torch.cat(public, -2), masks=torch.cat(masks, -2))


@dataclass(frozen=True)
class Coin:
    """Secret bits, opened under the dealer's random ones: bit = public XOR toss."""

    public: Tensor
    toss: Tensor  # additive shares
