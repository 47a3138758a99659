"""Choosing a device and a number type, and coping with too little memory."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from tllm.ops.core.errors import InputError, RunError, first_line
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.ranks import local_rank

T = TypeVar("T")
R = TypeVar("R")


def choose_device(name: str) -> torch.device:
    """`auto` is this rank's GPU if there is one, else the CPU. Every load begins here."""
    # On CUDA, transformers would fetch kernels from the hub and run them, inside diffusers too.
    os.environ["USE_HUB_KERNELS"] = "NO"
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{local_rank()}" if name == "cuda" else name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error)
        raise InputError(f"--device {name} is not usable ({cause}). Try --device cpu.") from error
    return device


def compute_dtype(device: torch.device, weights: str) -> torch.dtype:
    """Float32, or bfloat16 for 16-bit weights on a GPU; float16 gradients would underflow."""
    half = weights in {"bfloat16", "float16"}
    on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported()
    return torch.bfloat16 if half and on_gpu else torch.float32


def peak_memory() -> int | None:
    """The most bytes that this process has held in main memory."""
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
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
            torch.cuda.empty_cache()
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
