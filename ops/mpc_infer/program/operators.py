"""Norm, activation, softmax and argmax from gates, in SOAL's narrow forms and the wide ones.

SOAL is by Zhao and Fang (ICLR 2026). These protocols are our reconstruction of it.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tllm.ops.mpc_infer.program.plan import ATTENTION, HIDDEN, NORMED, WIDE, Block, NarrowNorm
from tllm.ops.mpc_infer.protocol.curves import (
    GAPS,
    HIGH_POWER,
    LOG,
    POWER,
    ROOT,
    ROOT_LOWEST,
    Curve,
)
from tllm.ops.mpc_infer.protocol.engine import Engine
from tllm.ops.mpc_infer.protocol.values import Coin, Masked, Secret, join

LOGITS = 10  # fraction bits
_WIDE_INPUT, _WIDE_INVERSE = 15, 26
_RECIPROCAL = 16
_RECIPROCAL_FIT = (98 / 99, -80 / 99, 32 / 99)  # 1 / (1 + p) on [0, 1], to within 1 / 99 of it


def maximum(e: Engine, x: Secret, within: int, coarse: int = 0) -> Secret:
    """Along the last axis, by a tournament. No two values differ by 2^within or more."""
    while half := x.words.shape[-1] // 2:
        first, second = x[..., :half], x[..., half : 2 * half]
        gap = e.truncate(second - first, x.fraction, within)
        ahead = e.toss(e.at_least(gap, [0], coarse)[..., 0])
        x = join(first + e.select(ahead, gap), x[..., 2 * half :])
    return x


def argmax(e: Engine, logits: Secret, within: int) -> Secret:
    """The number of entries less the best one's index, so never zero. It rides in the low bits."""
    count = logits.words.shape[-1]
    bits = count.bit_length()
    labels = Secret(torch.arange(count, 0, -1, device=e.device) * e.owner, LOGITS + bits)
    best = maximum(e, e.round(logits, LOGITS) + labels, within, coarse=bits + 2)
    return Secret(best.words, 0, bits)


def _normalise(e: Engine, x: Secret, top: int, octaves: int) -> tuple[Secret, Coin]:
    """Scale words below 2^top by a power of 16, into [1/32, 1/2). x is [..., 1].

    Bit i of the coin says that x needed i factors of 16 or fewer.
    """
    opened = e.blind(x.modulo(top + 3))
    thresholds = [1 << top - 4 * (i + 1) for i in range(octaves - 1)]
    reached = e.toss(e.at_least(opened, thresholds, max(top - 4 * octaves - 4, 0))[..., 0, :])
    return replace(_stepped(e, reached, opened, 4), fraction=top + 1), reached


def _stepped(e: Engine, reached: Coin, x: Masked, bits: int) -> Secret:
    """x · 2^(bits · the number of clear bits)."""
    scales = 1 << bits * torch.arange(reached.public.shape[-1] + 1, device=e.device)
    savings = e.select(reached, x).map(lambda words: words * scales.diff()).total()
    return e.shares(x).map(lambda words: words * scales[-1]) - savings


def _times(x: Secret, factor: float) -> Secret:
    mantissa, exponent = math.frexp(factor)
    return Secret(x.words * round(mantissa * 2**16), x.fraction + 16 - exponent, x.ring)


def _inside(e: Engine, x: Secret, curve: Curve) -> Secret:
    """A curve of a value below 1, which must lie between its two thresholds."""
    value, reached = e.curve(e.truncate(x, curve.fraction, 0), curve)
    e.forbid(reached[..., 0] ^ reached[..., 1] ^ e.owner)
    return value


def norm(e: Engine, x: Secret, narrow: NarrowNorm | None, epsilon: float, fraction: int) -> Secret:
    """x over its root mean square. Centring, gain and bias are folded into the matrices."""
    width = x.words.shape[-1]
    opened = e.truncate(x, *((narrow.fraction, narrow.range) if narrow else (_WIDE_INPUT, WIDE)))
    squares = e.multiply(opened, opened).total() + e.constant(width * epsilon, 2 * opened.fraction)
    if narrow:
        root = _inside(e, replace(squares, fraction=squares.fraction + narrow.scale), ROOT)
        factor = math.sqrt(width * 2.0**-narrow.scale)
        within = math.ceil(math.log2(factor / math.sqrt(ROOT_LOWEST / 2)))
        inverse = e.truncate(_times(root, factor), NORMED - narrow.fraction, within)
    else:
        mantissa, reached = _normalise(e, squares, 61, 11)
        # A vector of zeros falls below the last octave, so allow for every root in the table.
        root = _stepped(e, reached, e.truncate(_inside(e, mantissa, ROOT), 16, 6), 2)
        factor = math.sqrt(width * 2.0 ** (squares.fraction - mantissa.fraction))
        inverse = e.truncate(_times(root, factor), _WIDE_INVERSE, 12)
    normed = e.multiply(opened, inverse)
    if normed.fraction > fraction:
        normed = e.shares(e.truncate(normed, ATTENTION, width.bit_length() // 2 + 1))
    return normed.raised(fraction)


def activation(e: Engine, x: Secret, name: str, within: int) -> Secret:
    """SIGMA's (Gupta et al., 2024): the ReLU and a table of what is left. One key serves both."""
    opened = e.truncate(x, GAPS[name].fraction, within)
    gap, positive = e.curve(opened, GAPS[name])
    return gap + e.select(e.toss(positive[..., 0]), opened)


def soal_silu(e: Engine, x: Secret, within: int) -> Secret:
    """SOAL's, from a power of two and a reciprocal: ReLU(x) - |x| p / (1 + p), with p = e^-|x|."""
    opened = e.truncate(x, GAPS["silu"].fraction, within)
    relu = e.select(e.toss(e.at_least(opened, [0])[..., 0]), opened)
    size = relu + relu - e.shares(opened)
    exponent = e.truncate(_times(size, -math.log2(math.e)), POWER.fraction, max(within + 1, 6))
    p = e.truncate(e.curve(exponent, POWER)[0], _RECIPROCAL, 1)
    constant, linear, square = _RECIPROCAL_FIT
    guess = _times(e.shares(p), linear) + _times(e.multiply(p, p), square)
    y = e.truncate(guess + e.constant(constant, 2 * _RECIPROCAL), _RECIPROCAL, 1)
    newton = e.truncate(e.constant(2, 0) - e.shares(y) - e.multiply(p, y), _RECIPROCAL, 1)
    inverse = e.truncate(e.multiply(y, newton), HIDDEN // 2, 1)
    numerator = e.truncate(e.multiply(e.truncate(size, size.fraction, within), p), HIDDEN // 2, 0)
    return relu - e.multiply(numerator, inverse)


def _log2(e: Engine, x: Secret, octaves: int) -> Secret:
    """Of a value from 1/16 up to 16^octaves / 16."""
    top = x.fraction - 4 + 4 * octaves
    mantissa, reached = _normalise(e, x, top, octaves)
    rest = _inside(e, mantissa, LOG)
    whole = e.count(reached).total().map(lambda words: 4 * words)
    return rest + whole + e.constant(top + 1 - x.fraction - 4 * (octaves - 1), 0)


def anchors(positions: Tensor, prefix: int) -> Tensor:
    """SOAL's four places where a row's largest score usually is: [rows] -> [rows, 4]."""
    places = [positions * 0, positions.clamp(max=prefix), (positions - 1).clamp(min=0), positions]
    return torch.stack(places, 1)


def softmax(e: Engine, scores: Secret, positions: Tensor, block: Block, prefix: int) -> Secret:
    """In base 2, over the keys up to each row's position: [heads, rows, keys].

    Each score is opened once. A first pass sums the powers, and a second divides by that sum in
    the exponent.
    """
    visible = torch.arange(scores.words.shape[-1], device=e.device) <= positions[:, None]
    x = e.round(scores, POWER.fraction).map(lambda w: torch.where(visible, w, w[..., :1]))
    places = anchors(positions, prefix)[None]
    rivals = x.map(lambda words: words.take_along_dim(places, -1)) if block.anchored else x
    shifted = e.truncate(x - maximum(e, rivals, block.score_range), x.fraction, block.score_range)
    powers, too_high = e.curve(shifted, HIGH_POWER if block.anchored else POWER)
    if block.anchored:
        e.forbid(too_high)
    total = _log2(e, powers.map(lambda words: words * visible).total(), 9 if block.anchored else 4)
    total = e.round(total, x.fraction).modulo(shifted.bits)
    return e.curve(shifted - e.blind(total), POWER)[0].map(lambda words: words * visible)
