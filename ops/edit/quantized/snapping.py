"""Choose weights that the block formats store as they are."""

import torch
from torch import Tensor

from tllm.ops.core.models.devices import to_float64
from tllm.ops.edit.quantized.formats import BLOCK, extreme

_STEP_BITS = 5  # with a code's three, these fill bfloat16's eight
_ROWS = 4096  # in float64 at a time
_DAMPING = 1e-5  # of the inputs' mean square


def _short(x: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((mantissa * 2**_STEP_BITS).round(), exponent - _STEP_BITS)


def _second_moment(inputs: Tensor) -> Tensor:
    total = to_float64(inputs.new_zeros(inputs.shape[1], inputs.shape[1]))
    for rows in map(to_float64, inputs.split(_ROWS)):
        total += rows.T @ rows
    return total / len(inputs)


def moment_of(on: Tensor, off: Tensor, weight: float = 3e-3) -> Tensor:
    """The mean of xxᵀ over the states `on`, and `weight` times that over `off`, in float64."""
    return _second_moment(on) + weight * _second_moment(off)


def snapped(rows: Tensor, moment: Tensor) -> Tensor:
    """Rows [n, d] on Q4_0's grid, which is part of Q5_0's, that read such inputs as `rows` do.

    Each entry's error is made up for by the entries after it, as in GPTQ (Frantar and others,
    arXiv 2210.17323). A column of zeros stays so. Other widths are never quantised.
    """
    width = rows.shape[1]
    if width % BLOCK:
        return rows
    work, live = rows.to(moment.device).double().clone(), rows.any(0).to(moment.device)
    damping = _DAMPING * moment.diagonal().mean()
    moment = moment * live * live[:, None]
    moment.diagonal().add_(damping)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moment))
    spread = torch.linalg.cholesky(inverse, upper=True)
    for start in range(0, width, BLOCK):
        end = start + BLOCK
        block, within = work[:, start:end], spread[start:end, start:end]
        step, leader = _short(extreme(block)[:, 0] / -8), block.abs().argmax(1)
        errors = torch.zeros_like(block)
        for i in range(BLOCK):
            # The format takes its step from the largest entry, so only that one has code -8.
            codes = (block[:, i] / step).nan_to_num(0).round().clamp(-7, 7)
            chosen = step * codes.where(leader != i, -8)
            errors[:, i] = (block[:, i] - chosen) / within[i, i]
            block[:, i + 1 :] -= errors[:, i, None] * within[i, i + 1 :]
            block[:, i] = chosen
        work[:, end:] -= errors @ spread[start:end, end:]
    return work.float().to(rows)
