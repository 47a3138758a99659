"""How much of my model's change from its base a suspect carries.

Two fine-tunes on like data move alike along their main directions. The fine detail that remains
owes more to one run's own rows and their order, and a descendant has all of it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from scipy.stats import t as student
from torch import Tensor

from tllm.ops.core.progress import progress
from tllm.ops.fingerprint.descent.layers import Layers
from tllm.ops.fingerprint.descent.start import SMALLEST_P, SharedStart
from tllm.ops.fingerprint.descent.streams import Reader
from tllm.ops.fingerprint.descent.twins import Twins, balanced

DERIVED, UNRELATED = 0.75, 0.4  # shares of the fine detail: above the one, and below the other
_FINEST, _FINE = 0.02, 0.1  # shares of a change's energy, from its weakest direction up
_WHOLE, _RISE = (0.95, 1.1), 0.07  # a descendant's share, and how much that differs by band
_ERRORS = 2
_UNITS, _MATRICES, _MATCHED = 4096, 16, 256  # in a matrix; in a layer; coordinates that match
_UNCHANGED = 1e-5  # float32's own noise in a unit of length 1
_LEAST_COSINE = 0.2
_LOST = 0.7  # twins this much worse than the base's mean that the matrix is gone


@dataclass(frozen=True)
class Share:
    """For each unit, the suspect's change and mine, both projected on one part of mine."""

    theirs: Tensor
    mine: Tensor

    @property
    def value(self) -> float:
        """1 for a descendant, whatever noise it has gained, and 0 for the base."""
        return float(self.theirs.sum() / self.mine.sum())

    @property
    def error(self) -> float:
        return float((self.theirs - self.value * self.mine).norm() / self.mine.sum())

    def _tail(self, gap: float) -> float:
        units = float(self.mine.sum() ** 2 / self.mine.square().sum())  # Kish's effective number
        return max(float(student.sf(gap / max(self.error, 1e-12), max(units - 1, 1))), SMALLEST_P)

    def p_above(self, share: float) -> float:
        return self._tail(self.value - share)

    def p_below(self, share: float) -> float:
        return self._tail(share - self.value)

    def exceeds(self, other: "Share", margin: float = 0) -> bool:
        """False if either part is empty."""
        error = math.hypot(self.error, other.error)
        return self.value - other.value > max(margin, _ERRORS * error)


@dataclass(frozen=True)
class Carried:
    """[units, bands], as in `Share`. The bands are the finest detail, the next, and the rest."""

    theirs: Tensor
    mine: Tensor

    @classmethod
    def joined(cls, parts: list["Carried"]) -> "Carried":
        return cls(torch.cat([p.theirs for p in parts]), torch.cat([p.mine for p in parts]))

    def _share(self, *bands: int) -> Share:
        return Share(self.theirs[:, bands].sum(1), self.mine[:, bands].sum(1))

    @property
    def detail(self) -> Share:
        return self._share(0, 1)

    @property
    def looks_retrained(self) -> bool:
        """Another run on my data shares less, the finer the detail. A descendant shares it all."""
        detail, (finest, fine, main) = self.detail, map(self._share, range(3))
        least, most = (detail.value + sign * _ERRORS * detail.error for sign in (-1, 1))
        is_short = most < _WHOLE[0] and main.exceeds(detail)
        return is_short or least > _WHOLE[1] or fine.exceeds(finest, _RISE)


def in_bands(change: Tensor) -> Tensor:
    """[units, coordinates, bands], by singular direction. A change of rank 1 is all finest."""
    energies, directions = torch.linalg.eigh((change.T @ change).double())  # weakest first
    weaker = (energies.cumsum(0) - energies) / energies.sum()
    bands = (weaker >= _FINEST).int() + (weaker >= _FINE).int()
    bases = (directions[:, bands == band].float() for band in range(3))
    return torch.stack([change @ basis @ basis.T for basis in bases], 2)


def carried(ours: Tensor, base: Tensor, rounded: Tensor, theirs: Tensor) -> Carried:
    """From the same units, each of length 1. `rounded` is the base in my number type.

    Whoever saves in that type shares some of its rounding errors. Measured from there, along my
    change from the exact base, they count for nothing.
    """

    def away(units: Tensor) -> Tensor:
        # At the length at which they have as much of my unit as mine has: noise would shorten them.
        return units / (units * ours).sum(1, keepdim=True).clamp(min=_LEAST_COSINE) - ours

    change, moved = -away(rounded), away(theirs) - away(rounded)
    details = in_bands(-away(base))
    # Each model's coordinates were rescaled a little differently, which is no change either.
    along = (
        torch.einsum("ucb,uc->cb", details, ours) / ours.square().sum(0).clamp(min=1e-30)[:, None]
    )
    details -= ours[:, :, None] * along
    return Carried(*(torch.einsum("uc,ucb->ub", x, details).double() for x in (moved, change)))


def _changed(
    mine: Layers, base: Layers, layer: int, before: int, read: Reader
) -> Iterator[list[Tensor]]:
    """The most changed units of each matrix, for each way of reading it."""
    keys = mine.matrices[layer]
    for key in keys[:: -(-len(keys) // _MATRICES)]:
        other = base.counterpart(before, key)
        olds = list(base.units(other)) if other else []
        ways = []
        for way, units in enumerate(map(read, mine.units(key))):
            change = torch.ones(len(units))
            if way < len(olds) and len(olds[way]) == len(units):
                change = (units - read(olds[way].to(mine.dtype(key)))).norm(dim=1)
            most, rows = change.topk(min(_UNITS, len(units)))
            ways.append(balanced(units)[rows[most > 0]])
        if all(map(len, ways)):
            yield ways


def _twins(
    units: Tensor, model: Layers, layer: int, read: Reader, dtype: torch.dtype | None = None
) -> Twins:
    twins = Twins(units, _MATCHED)
    for key in model.matrices[layer]:
        for candidates in model.units(key):
            twins.offer(balanced(read(candidates.to(dtype or candidates.dtype))), layer)
    return twins


def _in_layer(
    ways: list[list[Tensor]], exact: Twins, olds: Twins, others: Twins
) -> Iterator[Carried]:
    start = 0
    for choices in ways:
        spans = []
        for units in choices:
            spans.append((units, slice(start, start := start + len(units))))
        # Of a square's two readings, only the stream's survives a shuffle.
        units, span = max(spans, key=lambda pair: float(others.cosines[pair[1]].mean()))
        is_there = others.cosines[span].median() >= _LOST * olds.cosines[span].median()
        if is_there and (units - olds.units[span]).norm(dim=1).max() > _UNCHANGED:
            yield carried(units, exact.units[span], olds.units[span], others.units[span])


def carried_by_layer(
    mine: Layers, base: Layers, theirs: Layers, from_base: SharedStart, to_suspect: SharedStart
) -> dict[int, Carried]:
    """For each layer that I changed or added, and that the suspect has not dropped."""
    found, alignment = {}, to_suspect.alignment
    with progress("Comparing changes", len(from_base.layers)) as advance:
        for before, after in zip(from_base.layers, to_suspect.layers, strict=True):
            advance(1)
            if before.found and not after.found:
                continue
            ways = list(_changed(mine, base, before.layer, before.their_layer, alignment.mine))
            if not ways:
                continue
            units = torch.cat([units for choices in ways for units in choices])
            dtype = mine.dtype(mine.matrices[before.layer][0])
            olds = exact = _twins(units, base, before.their_layer, alignment.mine)
            if dtype not in {torch.float32, base.dtype(base.matrices[before.their_layer][0])}:
                olds = _twins(units, base, before.their_layer, alignment.mine, dtype)
            others = _twins(units, theirs, after.their_layer, alignment.theirs)
            if parts := list(_in_layer(ways, exact, olds, others)):
                found[before.layer] = Carried.joined(parts)
    return found
