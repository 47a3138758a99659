"""Stand-ins for a model's snapshots: what a thief might make of it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.altering import prune_weights, round_weights
from tllm.ops.core.progress import listening, silent
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.rules import Row
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.fingerprint.probes import Probe

_SNAPSHOTS, _STEPS_APART = 2, 4
_RATE = 2e-3  # of the typical size of a weight
VARIANTS = _SNAPSHOTS + 2


class _Practice:
    """A `Stepper` for a whole network of any kind."""

    sharded = False

    def __init__(self, net: Any, loss: Callable[[int], Tensor], first_step: int) -> None:
        self._parameters, self._loss, self._first_step = list(net.parameters()), loss, first_step
        self.weights = [parameter.detach() for parameter in self._parameters]
        self.kept: dict[str, Tensor] = {}

    @property
    def trainee(self) -> "_Practice":
        return self

    def norm(self, vector: list[Tensor]) -> float:
        return float(torch.nn.utils.get_total_norm(vector))

    def gradient(self, step: int) -> tuple[list[Tensor], Row]:
        with torch.enable_grad():
            loss = self._loss(self._first_step + step)
            found = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return [part.contiguous() for part in found], {"loss": loss.item()}

    def review(self, log: Sequence[Row]) -> Row:
        return {}

    def exhausted(self) -> bool:
        return False

    def workload(self) -> Row:
        return {}


def _fine_tunes(probe: Probe[Any], queries: Any, seed: int) -> Iterator[Probe[Any]]:
    tuned = probe.clone()
    loss = tuned.practice(queries, _SNAPSHOTS * _STEPS_APART, seed)
    sizes = [p.abs().mean() for p in tuned.body.parameters() if p.dim() > 1]
    plan = TrainPlan.constant(_STEPS_APART, _RATE * float(torch.stack(sizes).median()))
    for parameter in tuned.net.parameters():
        parameter.data = parameter.data.contiguous()  # fused Adam takes this layout for granted
    for snapshot in range(_SNAPSHOTS):
        with listening(silent):
            Loop(_Practice(tuned.net.requires_grad_(), loss, snapshot * _STEPS_APART), plan).run()
        tuned.net.requires_grad_(False)
        yield tuned.clone()


@torch.no_grad()
def variants(probe: Probe[Any], queries: Any, seed: int) -> Iterator[Probe[Any]]:
    """Two snapshots of a short fine-tune, a pruned copy and a rounded one."""
    yield from _fine_tunes(probe, queries, seed)
    pruned = probe.clone()
    prune_weights(pruned.body, 0.3)
    yield pruned
    del pruned
    coarse = probe.clone()
    round_weights(coarse.body, 4, 64)
    yield coarse
