"""llama.cpp's block formats, as the values that `llama-quantize` gives with no importance matrix.

Each takes rows [n, m] in float32, and gives every run of 16 or 32 weights its own even grid.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

BLOCK, SUPERBLOCK = 32, 256


@dataclass(frozen=True)
class Grid:
    """A weight becomes step · (code - zero), for the nearest code from 0 to `top`."""

    step: Tensor  # [blocks, 1], as are the next two
    inverse: Tensor  # some formats choose codes before they round the step to 16 bits
    zero: Tensor | float
    top: int

    def __call__(self, rows: Tensor) -> Tensor:
        codes = rows.reshape(len(self.step), -1) * self.inverse
        codes.add_(self.zero + 0.5).floor_().clamp_(0, self.top)
        return codes.sub_(self.zero).mul_(self.step).view(rows.shape).to(rows.dtype)


Format = Callable[[Tensor], Grid]


def _half(x: Tensor) -> Tensor:
    return x.half().float()


def _ratio(above: Tensor | float, below: Tensor) -> Tensor:
    """Zero where a block is empty."""
    return torch.where(below == 0, 0, (above + torch.zeros_like(below)) / below)


def extreme(blocks: Tensor) -> Tensor:
    """Each row's first entry of the largest size, with its sign: [n, 1]."""
    return blocks.gather(1, blocks.abs().argmax(1, keepdim=True))


def _centred(step: Tensor, zero: int, top: int) -> Grid:
    """A step that 16 bits cannot hold empties its block, and its inverse could overflow."""
    stored = _half(step)
    return Grid(stored, torch.where(stored == 0, 0, 1 / step), zero, top)


def _lopsided(levels: int, rows: Tensor) -> Grid:
    """The extreme weight takes the code that has no opposite."""
    step = extreme(rows.reshape(-1, BLOCK)) / (-levels / 2)
    return _centred(step, levels // 2, levels - 1)


q4_0: Format = partial(_lopsided, 16)
q5_0: Format = partial(_lopsided, 32)


def q8_0(rows: Tensor) -> Grid:
    step = rows.reshape(-1, BLOCK).abs().amax(1, keepdim=True) / 127
    return _centred(step, 127, 254)


def _shared(steps: Tensor, blocks: int, top: int) -> Tensor:
    """Steps as whole multiples, up to `top`, of a 16-bit number that a superblock shares."""
    steps = steps.view(-1, blocks)
    largest = extreme(steps)
    multiples = (_ratio(top, largest) * steps).round().clamp(max=abs(top) - (top < 0))
    return (_half(largest / top) * multiples).view(-1, 1)


def q4_k(rows: Tensor) -> Grid:
    """Of 22 ways to give out the codes, the one whose weighted least-squares line fits best."""
    x = rows.reshape(-1, BLOCK)
    weights = x.square().mean(1, keepdim=True).sqrt() + x.abs()

    def total(values: Tensor) -> Tensor:
        return (weights * values).sum(1, keepdim=True)

    def codes_for(levels: float) -> Tensor:
        return ((x - low) * _ratio(levels, high - low)).round_().clamp_(0, 15)

    low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True)
    mass, first, step = weights.sum(1, keepdim=True), total(x), (high - low) / 15
    least = total((step * codes_for(15) + low - x).square())
    for tenths in range(140, 161):
        codes = codes_for(tenths / 10)
        linear, square, mixed = total(codes), total(codes * codes), total(codes * x)
        determinant = mass * square - linear * linear
        start = _ratio(square * first - linear * mixed, determinant)
        slope = _ratio(mass * mixed - first * linear, determinant)
        slope, start = torch.where(start > 0, _ratio(mixed, square), slope), start.clamp(max=0)
        error = total((slope * codes + start - x).square())
        better = (determinant > 0) & (error < least)
        step, low = slope.where(better, step), start.where(better, low)
        least = error.where(better, least)
    step, depth = (_shared(part, SUPERBLOCK // BLOCK, 63) for part in (step, -low))
    step = step.clamp(min=1e-12)  # a block with no step still has its offset
    return Grid(step, 1 / step, depth / step, 15)


def q6_k(rows: Tensor) -> Grid:
    """Of 19 ways to give out the codes, the one that fits the large weights best."""
    x = rows.reshape(-1, BLOCK // 2)
    weights, largest = x.square(), extreme(x)
    step, best = torch.zeros_like(largest), torch.zeros_like(largest)
    for tenths in (320, *range(311, 320), *range(321, 330)):
        codes = (x * _ratio(-tenths / 10, largest)).round_().clamp_(-32, 31)
        weighted = weights * codes
        mixed = (weighted * x).sum(1, keepdim=True)
        slope = _ratio(mixed, (weighted * codes).sum(1, keepdim=True))
        step, best = slope.where(slope * mixed > best, step), best.maximum(slope * mixed)
    step = _shared(step, 2 * SUPERBLOCK // BLOCK, -128)
    return Grid(step, _ratio(1, step), 32, 63)
