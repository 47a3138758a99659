"""Sharing work between the processes that torchrun starts. With one process, all is a no-op."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def _setting(name: str, default: int) -> int:
    # Schedulers export RANK and WORLD_SIZE to lone processes too; only torchrun sets this one.
    return int(os.environ.get(name, default)) if "TORCHELASTIC_RUN_ID" in os.environ else default


def rank() -> int:
    return _setting("RANK", 0)


def local_rank() -> int:
    return _setting("LOCAL_RANK", 0)


def world_size() -> int:
    return _setting("WORLD_SIZE", 1)


def wants_sharding() -> bool:
    """Whether `accelerate launch`, or the user, has configured FSDP."""
    asked = os.environ.get("ACCELERATE_USE_FSDP", "").lower() in {"true", "1"}
    return asked and world_size() > 1


def my_share(items: Sequence[T]) -> Sequence[T]:
    """The items that fall to this rank."""
    return items[rank() :: world_size()]


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Be in the process group for the length of the block."""
    from torch import accelerator, distributed

    if world_size() == 1:
        yield
        return
    backend = "gloo"
    if device.type != "cpu":
        accelerator.set_device_index(device)
        backend = f"cpu:gloo,{device.type}:{distributed.get_default_backend_for_device(device)}"
    distributed.init_process_group(backend, timeout=timedelta(hours=12))
    try:
        yield
    finally:
        distributed.destroy_process_group()


def total(tensor: torch.Tensor) -> torch.Tensor:
    """Sum over the ranks, in place."""
    from torch import distributed

    if world_size() > 1:
        distributed.all_reduce(tensor)
    return tensor


def everywhere(condition: bool) -> bool:
    """Whether the condition holds on every rank, so that all take the same branch."""
    import torch

    return int(total(torch.tensor([int(condition)]))) == world_size()
