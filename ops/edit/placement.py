"""Where an edit keeps its large tensors and does its algebra: on the model's devices, if it can."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from tllm.ops.core.models.devices import empty_cache, float64_device, is_out_of_memory, spare_memory
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES

P = ParamSpec("P")
R = TypeVar("R")

CPU = torch.device("cpu")
_HEADROOM = 24  # matrices of a covariance's size, for the searches and solves beside it


def by_device(model: Model, on_cpu: int, on_accelerator: int) -> int:
    """A batch size. Batches that suit a CPU's cache would leave a GPU waiting for Python."""
    return on_cpu if model.device.type == "cpu" else on_accelerator


def pack_nodes(model: Model) -> int:
    return by_device(model, PACK_NODES, 3 * PACK_NODES)


def room_for(device: torch.device, numbers: int) -> torch.device:
    """The device if that many float32 numbers leave half of its free memory, or else the CPU."""
    return device if device.type == "cpu" or 8 * numbers <= spare_memory(device) else CPU


def resting(matrix: Tensor, device: torch.device) -> Tensor:
    """A matrix that is kept for later: on the device while that leaves plenty, or else the CPU."""
    return matrix.to(room_for(device, _HEADROOM // 2 * matrix.numel()))


def in_float64(work: Callable[P, R]) -> Callable[P, R]:
    """Give the work float64 copies of its tensors, and its caller float32 results.

    It runs on the first accelerator that holds one of them, and the results lie there. The CPU
    steps in if that device has no float64, or too little memory.
    """

    @wraps(work)
    def run(*given: P.args, **named: P.kwargs) -> R:
        home = next((x.device for x in given if isinstance(x, Tensor) and not x.is_cpu), CPU)

        def attempt(device: torch.device) -> Any:
            wide: Any = (
                x.to(device).to(torch.float64, copy=True) if isinstance(x, Tensor) else x
                for x in given
            )
            return _narrowed(work(*wide, **named), home)

        try:
            found: R = attempt(float64_device(home))
        except RuntimeError as error:
            if home == CPU or not is_out_of_memory(error):
                raise
        else:
            return found
        empty_cache()
        found = attempt(CPU)
        return found

    return run


def _narrowed(found: Any, device: torch.device) -> Any:
    if isinstance(found, tuple):
        return tuple(_narrowed(part, device) for part in found)
    return found.float().to(device) if isinstance(found, Tensor) else found
