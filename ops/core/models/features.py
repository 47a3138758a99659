"""A frozen encoder's outputs, computed once and then read from the cache."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.progress import progress
from tllm.ops.core.storage import cache

T = TypeVar("T")
_BATCH = 8


@torch.no_grad()
def cached_features(
    encoder: object,
    items: Sequence[T],
    names: Sequence[object],
    compute: Callable[[Sequence[T]], Sequence[Tensor]],
    task: str,
) -> list[Tensor]:
    """One tensor for each item, on the CPU. `encoder` and an item's name must settle it.

    With None for `encoder`, the cache is neither read nor written.
    """
    folder = cache.cache_folder() / "features" / cache.digest(encoder)
    files = [folder / f"{cache.digest(name)}.safetensors" for name in names]
    known = set(files) if encoder is not None else ()
    found = {file: kept["features"] for file in known if (kept := cache.recall(file))}
    missing = list(
        {f: item for f, item in zip(files, items, strict=True) if f not in found}.items()
    )
    backoff = Backoff()
    with progress(task, len(missing)) as advance:
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            parts = backoff(compute, [item for _, item in batch])
            for (file, _), value in zip(batch, (x for part in parts for x in part), strict=True):
                found[file] = value.float().cpu().clone()
                if encoder is not None:
                    cache.remember(file, {"features": found[file]})
            advance(len(batch))
    return [found[file] for file in files]
