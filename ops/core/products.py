"""Float32 matrix products through oneDNN, which outruns PyTorch's default BLAS on AMD CPUs."""

import platform
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

_AVAILABLE = (
    platform.machine().lower() in {"x86_64", "amd64"}
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_FEWEST_ROWS = 16  # below this, repacking the weight costs more than it saves


def _suits(x: Tensor) -> bool:
    rows = x.numel() // x.shape[-1]
    return _AVAILABLE and x.is_cpu and x.dtype == torch.float32 and rows >= _FEWEST_ROWS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weightᵀ + bias, outside autograd: [..., m], [d, m] -> [..., d]."""
    if not _suits(x):
        return nn.functional.linear(x, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


def add_gram(total: Tensor, rows: Tensor) -> None:
    """total += rowsᵀ rows, computing only the blocks on and above the diagonal."""
    columns = rows.T.to(total).contiguous()
    size = max(256, len(total) // 6)
    for start in range(0, len(total), size):
        end = start + size
        strip = linear(columns[start:end], columns[start:])
        total[start:end, start:] += strip
        total[end:, start:end] += strip[:, size:].T


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, context.weight.T), None, None


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, with gradients. It is fast when only x needs one."""
    if weight.requires_grad or (bias is not None and bias.requires_grad) or not _suits(x):
        return nn.functional.linear(x, weight, bias)
    product: Tensor = _FrozenLinear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return product


def _forward(module: nn.Linear | Conv1D, x: Tensor) -> Tensor:
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    return frozen_linear(x, weight, module.bias)


def speed_up(net: nn.Module) -> None:
    """Send the model's frozen linear layers through `linear`. Trainable ones are unaffected."""
    for module in net.modules():
        if isinstance(module, nn.Linear | Conv1D):
            module.forward = partial(_forward, module)  # type: ignore[method-assign]
        elif isinstance(module, NewGELUActivation):  # the same formula, in one pass and not eight
            module.forward = partial(nn.functional.gelu, approximate="tanh")  # type: ignore[method-assign]


def product_rate(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """Operations a second in the best of a few [1024, 768] by [768, 3072] products."""
    x, weight = (torch.ones(rows, 768, device=device, dtype=dtype) for rows in (1024, 3072))
    times = []
    for _ in range(10):
        started = time.perf_counter()
        linear(x, weight)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * len(x) * weight.numel() / min(times)
