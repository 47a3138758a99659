"""Every choice that depends on the device: which one, its number types, and its memory."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tllm.ops.core.checkpoints.hub_kernels import forbid_hub_kernels
from tllm.ops.core.errors import InputError, RunError, first_line
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.ranks import local_rank, world_size

T = TypeVar("T")
R = TypeVar("R")

# The CPU, MPS and CUDA's libraries raise a plain RuntimeError.
_NO_MEMORY = re.compile(
    "can't allocate memory|not enough memory|out of memory|Invalid buffer size|_ALLOC_FAILED"
)


def choose_device(name: str) -> torch.device:
    """`auto` is $TLLM_DEVICE, or this rank's accelerator, or the CPU. Every load begins here."""
    forbid_hub_kernels()
    if name == "auto":
        name = os.environ.get("TLLM_DEVICE") or name
    if name.startswith("mps") and world_size() > 1:
        raise InputError("Processes cannot share work on MPS. Drop torchrun, or use --device cpu.")
    if name == "auto":
        found = torch.accelerator.current_accelerator(check_available=True)
        name = "cpu" if found is None or (found.type == "mps" and world_size() > 1) else found.type
    try:
        device = torch.device(name)
        if device.type != "cpu" and device.index is None:
            device = torch.device(device.type, local_rank())
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error)
        raise InputError(f"--device {name} is not usable ({cause}). Try --device cpu.") from error
    return device


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work goes: the device itself, or the CPU if it lacks that type, as MPS does."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return torch.device("cpu")
    return device


def to_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, on its `float64_device`. It must move before it is converted."""
    return tensor.to(float64_device(tensor.device)).double()


def has_bfloat16(device: torch.device) -> bool:
    """Whether a device has bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cpu":  # only on request, so that by default every CPU gives the same result
        return os.environ.get("TLLM_CPU_BFLOAT16") == "1"
    if device.type == "mps":
        mps = torch.backends.mps
        return mps.is_macos_or_newer(14, 0) and not re.match(r"Apple M1\b", mps.get_name())
    supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    if supported is None:
        return False
    if "including_emulation" not in inspect.signature(supported).parameters:
        return bool(supported())
    with torch.accelerator.device_index(device.index):
        return bool(supported(including_emulation=False))


def compute_dtype(device: torch.device, weights: str, asked: str = "auto") -> torch.dtype:
    """Float32, or bfloat16 for 16-bit weights on a GPU; float16 gradients would underflow.

    A GPU that only emulates bfloat16 gets it when `--dtype` has `asked` for it, to save memory.
    """
    if weights not in {"bfloat16", "float16"}:
        return torch.float32
    forced = asked == "bfloat16" and device.type != "cpu"
    return torch.bfloat16 if forced or has_bfloat16(device) else torch.float32


def autocast(device: torch.device) -> AbstractContextManager[object]:
    """Mixed precision for training, where the device gains by it."""
    return torch.autocast(device.type, torch.bfloat16) if has_bfloat16(device) else nullcontext()


def _spread(skeleton: Any, dtype: torch.dtype) -> str | dict[str, Any]:
    """`from_pretrained`'s `device_map` over every GPU, which never divides a block.

    transformers would divide the blocks of a model that does not name them, such as DistilBERT,
    and their residual sums then mix devices.
    """
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    if skeleton._no_split_modules:
        return "auto"
    whole = set()  # the blocks, and whatever holds no blocks, such as the embeddings
    for module in skeleton.modules():
        if isinstance(module, nn.ModuleList):
            whole |= {type(block).__name__ for block in module}
        elif not any(isinstance(part, nn.ModuleList) for part in module.modules()):
            whole.add(type(module).__name__)
    shared = {"no_split_module_classes": sorted(whole), "dtype": dtype}
    return dict(infer_auto_device_map(skeleton, get_balanced_memory(skeleton, **shared), **shared))


def placement(
    skeleton: Any, weights: str, options: RunOptions, dtype: torch.dtype | None = None
) -> dict[str, Any]:
    """The `dtype` and `device_map` with which `from_pretrained` loads such `weights`."""
    device = choose_device(options.device)
    dtype = dtype or compute_dtype(device, weights, options.dtype)
    if device.type == "cpu":
        return {"dtype": dtype, "device_map": None}
    return {
        "dtype": dtype,
        "device_map": _spread(skeleton, dtype) if options.device_map else device,
    }


def empty_cache() -> None:
    """Hand the accelerator's unused memory back."""
    if (found := torch.accelerator.current_accelerator(check_available=True)) is not None:
        getattr(torch.get_device_module(found), "empty_cache", torch.accelerator.empty_cache)()


def free_memory(options: RunOptions) -> int | None:
    """Bytes that are free on the accelerators that a model would take, if they can tell."""
    if (device := choose_device(options.device)).type == "cpu":
        return None
    empty_cache()
    indices = range(torch.accelerator.device_count()) if options.device_map else [device.index]
    try:
        return sum(torch.accelerator.get_memory_info(index)[0] for index in indices)
    except RuntimeError:
        return None


def spare_memory(device: torch.device) -> int:
    """Bytes that new tensors can take on one accelerator. One that cannot tell sets no limit."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    try:
        idle = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(
            device
        )
        return torch.accelerator.get_memory_info(device)[0] + max(idle, 0)
    except RuntimeError:
        return sys.maxsize


def peak_device_memory() -> int | None:
    """The most bytes that tensors have held on one accelerator, if any was used and can tell."""
    try:
        indices = range(torch.accelerator.device_count())
        return max(map(torch.accelerator.max_memory_allocated, indices), default=0) or None
    except RuntimeError:  # its allocator keeps no statistics
        return None


def peak_memory() -> int | None:
    """The most bytes that this process has held in main memory."""
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def peaks() -> dict[str, int | None]:
    """Both peaks, as a result's details name them."""
    return {"peak_memory_bytes": peak_memory(), "peak_device_memory_bytes": peak_device_memory()}


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Backoff:
    """Runs work on a batch, in smaller parts from the first time that memory runs out."""

    def __init__(self) -> None:
        self._size: int | None = None

    def __call__(self, work: Callable[[Sequence[T]], R], items: Sequence[T]) -> list[R]:
        results, done = [], 0
        while done < len(items):
            part = items[done:][: self._size]
            try:
                results.append(work(part))
                done += len(part)
                continue
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if len(part) == 1:
                    raise RunError("Out of memory, even on a batch of one.") from error
            # Outside the handler, so that the traceback no longer pins the failed tensors.
            self._size = len(part) // 2
            empty_cache()
            warn(f"Memory ran out, so batches were cut to {self._size}.")
        return results


def run_batches(
    work: Callable[[Sequence[T]], R], batches: Iterable[Sequence[T]], task: str | None
) -> list[R]:
    """What the work gives for each batch, or for each part of one, under a progress bar."""
    backoff, batches, results = Backoff(), list(batches), []
    with progress(task, sum(map(len, batches))) as advance:
        for batch in batches:
            results += backoff(work, batch)
            advance(len(batch))
    return results
