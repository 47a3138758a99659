"""Stand-ins for a model's snapshots: what a thief might make of it."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import torch

from tllm.ops.core.models.compression import prune_weights, round_weights
from tllm.ops.core.progress import listening, silent
from tllm.ops.core.training.descent import Descent
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.fingerprint.probes import ModelProbe

_SNAPSHOTS, _STEPS_APART = 2, 4
_RATE = 2e-3  # of the typical size of a weight
VARIANTS = _SNAPSHOTS + 2


def _fine_tunes(probe: ModelProbe[Any], queries: Any, seed: int) -> Iterator[ModelProbe[Any]]:
    tuned = probe.clone()
    loss = tuned.practice(queries, _SNAPSHOTS * _STEPS_APART, seed)
    sizes = [p.abs().mean().cpu() for p in tuned.body.parameters() if p.dim() > 1]
    plan = TrainPlan.constant(_STEPS_APART, _RATE * float(torch.stack(sizes).median()))
    steps = count()
    for _ in range(_SNAPSHOTS):
        with listening(silent):
            Loop(Descent(tuned.net.parameters(), lambda _: [loss(next(steps))]), plan).run()
        tuned.net.requires_grad_(False)
        yield tuned.clone()


@torch.no_grad()
def variants(probe: ModelProbe[Any], queries: Any, seed: int) -> Iterator[ModelProbe[Any]]:
    """Two snapshots of a short fine-tune, a pruned copy and a rounded one."""
    yield from _fine_tunes(probe, queries, seed)
    pruned = probe.clone()
    prune_weights(pruned.body, 0.3)
    yield pruned
    del pruned
    coarse = probe.clone()
    round_weights(coarse.body, 4, 64)
    yield coarse
