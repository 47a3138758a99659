"""What people do to weights to make them small: rounding and pruning."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `eval` names its metrics after ROUNDINGS before it needs torch
    from torch import Tensor, nn

ROUNDINGS = {"int8": (8, None), "int4": (4, 64)}  # bits, and weights that share a scale


def rounded(weight: "Tensor", bits: int, group: int | None) -> "Tensor":
    """[out, in] rounded to the nearest of a symmetric grid, scaled for each row or group in it."""
    from torch import nn

    rows, width = weight.shape
    size = group or width
    groups = nn.functional.pad(weight.float(), (0, -width % size)).reshape(rows, -1, size)
    step: Tensor = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).view(rows, -1)[:, :width]


def _matrices(net: "nn.Module") -> Iterator["Tensor"]:
    """Writable [out, ...] views of the linear and convolutional layers, and of each expert."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    from tllm.ops.core.checkpoints.structure import is_experts

    for module in net.modules():
        if isinstance(module, nn.Linear | nn.Conv2d | Conv1D):
            yield module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        elif is_experts(module):
            for stack in (p.data for p in module.parameters(recurse=False) if p.dim() == 3):
                yield from stack.mT if getattr(module, "is_transposed", False) else stack


def round_weights(net: "nn.Module", bits: int, group: int | None = None) -> None:
    for weight in _matrices(net):
        weight.copy_(rounded(weight.flatten(1), bits, group).reshape(weight.shape))


def quantize(blocks: Iterable["nn.Module"], kind: str) -> None:
    """Round in one of the ways of ROUNDINGS. Embeddings and heads are left, as is usual."""
    for block in blocks:
        round_weights(block, *ROUNDINGS[kind])


def prune_weights(net: "nn.Module", share: float) -> None:
    """Zero that share of each row: its smallest weights."""
    for weight in _matrices(net):
        rows = weight.flatten(1)
        smallest = rows.abs().topk(int(share * rows.shape[1]), largest=False, sorted=False).indices
        weight.copy_(rows.scatter(1, smallest, 0).reshape(weight.shape))
