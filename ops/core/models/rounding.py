"""Store a change in 16 bits without losing it."""

import zlib

import torch
from torch import Tensor

_ENOUGH_KEPT = 0.98


def overlap(old: Tensor, new: Tensor, stored: Tensor) -> tuple[float, float]:
    """The stored change times the wanted one, and the wanted one's square: kept is their ratio."""
    wanted = (new - old).flatten()
    saved = (stored.float() - old.to(stored.dtype).float()).flatten()
    return float(saved @ wanted), float(wanted @ wanted)


def round_change(old: Tensor, new: Tensor, dtype: torch.dtype) -> Tensor:
    """`new` in `dtype`. Both are float32.

    A change of under half a step rounds back to the old weight. Where that loses much, each
    weight goes to its farther neighbour with the chance that keeps the change on average.
    """
    nearest = new.to(dtype)
    kept, size = overlap(old, new, nearest)
    if dtype == torch.float32 or kept >= _ENOUGH_KEPT * size:
        return nearest
    error = new - nearest.float()
    farther = nearest.nextafter(torch.full_like(error, torch.inf).copysign(error).to(dtype))
    # Seeded by the change, so that a run repeats and successive changes draw afresh.
    seeded = torch.Generator(new.device).manual_seed(zlib.crc32(size.hex().encode()))
    draws = torch.rand(new.shape, generator=seeded, device=new.device)
    return torch.where(draws < error / (farther.float() - nearest.float()), farther, nearest)
