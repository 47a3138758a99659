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
_ALIGNMENT = 32  # bytes
_FEWEST_ROWS = 16  # below this, repacking the weight costs more than it saves
_SMALLEST_WEIGHT = 2**16  # below this, so does compiling a kernel for each number of rows


def _suits(x: Tensor, weight: Tensor) -> bool:
    large = weight.numel() >= _SMALLEST_WEIGHT and x.numel() >= _FEWEST_ROWS * x.shape[-1]
    exact = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return large and _AVAILABLE and x.is_cpu and exact


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weightᵀ + bias, outside autograd: [..., m], [d, m] -> [..., d]."""
    if not _suits(x, weight) or not weight.is_contiguous():  # the BLAS is faster on other layouts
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


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        rows, of_weight = gradient.flatten(0, -2), None
        if wanted[1]:
            # In the weight's own layout, or autograd would copy it.
            inputs, stored = x.flatten(0, -2), weight.is_contiguous()
            left, right = (rows, inputs) if stored else (inputs, rows)
            of_weight = linear(left.T.contiguous(), right.T)
            of_weight = of_weight if stored else of_weight.T
        of_x = linear(gradient, weight.T) if wanted[0] else None
        return of_x, of_weight, rows.sum(0) if wanted[2] else None


def differentiable_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, with gradients."""
    if not _suits(x, weight):
        return nn.functional.linear(x, weight, bias)
    product: Tensor = _Linear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return product


def _forward(module: nn.Linear | Conv1D, x: Tensor) -> Tensor:
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    return differentiable_linear(x, weight, module.bias)


def speed_up(net: nn.Module) -> None:
    """Send the model's linear layers through `linear`, with weights laid out for it."""
    for module in net.modules():
        if isinstance(module, Conv1D):
            module.weight.data = module.weight.data.T.contiguous().T
        if (
            type(module) is nn.Linear or type(module) is Conv1D
        ):  # a subclass may do anything with its weight
            module.forward = partial(_forward, module)  # type: ignore[method-assign]
        elif isinstance(module, NewGELUActivation):  # the same formula, in one pass and not eight
            module.forward = partial(nn.functional.gelu, approximate="tanh")  # type: ignore[method-assign]
    for parameter in net.parameters():
        # A memory-mapped file can leave numbers at odd addresses, which halves the speed.
        if parameter.data_ptr() % _ALIGNMENT:
            parameter.data = parameter.data.clone()


def product_rate(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """Operations a second in the best of a few [1024, 768] by [768, 3072] products."""
    x, weight = (torch.ones(rows, 768, device=device, dtype=dtype) for rows in (1024, 3072))
    times = []
    for _ in range(10):
        started = time.perf_counter()
        linear(x, weight)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * len(x) * weight.numel() / min(times)
