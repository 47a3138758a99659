"""Non-linear functions as tables that one round can evaluate.

An opened value c = x + r splits as x = knot + c_low - r_low. A point function key finds the knot,
and carries a few basis functions of r_low. For each public c_low and each knot, the table holds
the least-squares weights of those functions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

_BASIS_BITS = 13
_NODES = 16


@dataclass(frozen=True)
class Curve:
    """A function on a window of knots, and zero outside it."""

    name: str
    function: Callable[[Tensor, Tensor], Tensor]  # of x and its knot
    fraction: int  # of the input
    step: int  # knots are 2^step units apart
    knots: range
    thresholds: tuple[int, ...] = ()  # knots to compare with as well
    kind: Literal["cubic", "exponential"] = "cubic"
    out_fraction: int = 28

    @property
    def payload(self) -> int:
        return 4 if self.kind == "cubic" else 1

    @property
    def units(self) -> range:
        """The inputs that the exact table lists."""
        return range(self.knots.start << self.step, self.knots.stop << self.step)

    @property
    def limits(self) -> list[int]:
        return [knot << self.step for knot in self.thresholds]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        fitted = (2**self.step, len(self.knots), self.payload)
        return {self.name: fitted, f"{self.name}.exact": (1, len(self.units), 1)}

    def _basis(self, low: Tensor) -> Tensor:
        if self.kind == "exponential":  # 2^x = 2^(knot + c_low) · 2^-r_low, as in SOAL
            return torch.exp2(-low / 2**self.fraction)[:, None]
        t = (2 * low + 1) / 2**self.step - 1
        return torch.stack([t**0, t, (3 * t**2 - 1) / 2, (5 * t**3 - 3 * t) / 2], 1)

    def payloads(self) -> Tensor:
        """[2^step, payload]: what a key carries for each r_low."""
        lows = torch.arange(2**self.step, dtype=torch.float64)
        return self._basis(lows).mul(2**_BASIS_BITS).round().long()

    def tables(self) -> dict[str, Tensor]:
        """Knots run downwards, because a larger mask means a smaller value."""
        unit, span = 2.0**-self.fraction, 2**self.step
        nodes = torch.linspace(0, span - 1, _NODES, dtype=torch.float64)
        knots = torch.tensor(self.knots[::-1], dtype=torch.float64)[:, None] * span
        inputs = knots + torch.arange(span)[:, None, None] - nodes
        fitted = self.function(inputs * unit, knots) @ torch.linalg.pinv(self._basis(nodes)).T
        every = torch.tensor(self.units[::-1], dtype=torch.float64)[None, :, None]
        scaled = fitted * 2 ** (self.out_fraction - _BASIS_BITS)
        exact = self.function(every * unit, every) * 2**self.out_fraction
        return dict(zip(self.shapes, (scaled.round().long(), exact.round().long()), strict=True))


def _beyond_relu(name: str, step: int, reach: int) -> Curve:
    """An activation less the ReLU vanishes away from zero, so a short window covers any input."""

    def gap(x: Tensor, knot: Tensor) -> Tensor:
        return ACTIVATIONS[name](x) - x * (knot >= 0)

    return Curve(name, gap, 11, step, range(-reach, reach + 2), (0,))


def _powers(name: str, stop: int, *thresholds: int) -> Curve:
    knots = range(-9, stop)
    return Curve(name, lambda x, _: x.exp2(), 10, 11, knots, thresholds, "exponential", 29)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
    "silu": silu,
}
GAPS = {
    "gelu": _beyond_relu("gelu", 10, 8),
    "gelu_tanh": _beyond_relu("gelu_tanh", 10, 8),
    "silu": _beyond_relu("silu", 11, 12),
}
POWER = _powers("power", 2)  # of x ≤ 0
HIGH_POWER = _powers("high_power", 12, 12)
HEADROOM = 22  # HIGH_POWER holds for every x below this
ROOT = Curve("root", lambda x, _: x.rsqrt(), 18, 6, range(3, 4097), (3, 4097))
ROOT_LOWEST = math.ldexp(ROOT.units.start, -ROOT.fraction)
LOG = Curve("log", lambda x, _: x.log2(), 17, 10, range(3, 129), (3, 129))
