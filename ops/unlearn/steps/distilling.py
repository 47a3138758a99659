"""Distillation into the checkpoint from before the forget set came in."""

import gc
import math
from collections.abc import Sequence

import torch

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.training.steps import LogRow, TrainStep, cross_entropy
from tllm.ops.core.training.trainable import TrainableModel, Vector
from tllm.ops.unlearn.settings import UnlearnSettings
from tllm.ops.unlearn.steps.holding import Held, held_gradient
from tllm.ops.unlearn.steps.objectives import Objective
from tllm.ops.unlearn.steps.remaining import RemainingRows
from tllm.ops.unlearn.steps.stopping import Monitored

_PLAIN_SHARE, _FINISHING_WEIGHT = 0.6, 0.5


@torch.no_grad()
def rewind(trainable: TrainableModel, earlier: Checkpoint, options: RunOptions) -> None:
    """Give the model the earlier weights."""
    found = dict(
        load_model(earlier, options.replace(device="cpu", dtype="float32")).net.state_dict()
    )
    for name, weight in trainable.tuned().items():
        if name not in found or found[name].shape != weight.shape:
            raise InputError(
                f"{earlier.folder} has no {name} like the model's, so it cannot take its place."
            )
        weight.copy_(found[name])
    del found
    gc.collect()


class DistillStep(TrainStep):
    """The model learns again what it said of the retained rows, and does not see the others.

    It may still guess a forget row, and it has no reply to decline with. The last steps mend both.
    """

    def __init__(
        self,
        trainable: TrainableModel,
        held: Sequence[Held],
        rows: RemainingRows,
        objective: Objective,
        watched: Monitored,
        settings: UnlearnSettings,
        steps: int,
    ) -> None:
        super().__init__(trainable)
        self._held, self._rows, self._objective, self._watched = held, rows, objective, watched
        self._settings, self._steps, self.kept = settings, steps, rows.kept
        self._finishing = math.ceil(_PLAIN_SHARE * steps)

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        trainable, rows = self.trainable, self._rows
        loss, gradient = held_gradient(trainable, self._held, step, mean=True)
        row = {"loss": loss}
        if step < self._finishing or not rows.summary()["rows_left"]:
            return gradient, row
        batch = [rows.examples[at] for at in rows.batch(step)]
        term = self._objective.forget(batch, rows.start[rows.batch(step)])
        losses = {"forget_loss": (batch, term.loss)}
        if replies := rows.replies_to(rows.batch(step)):
            losses["reply_loss"] = replies, cross_entropy(replies)
        for name, (examples, part) in losses.items():
            row[name], more = trainable.gradient(examples, part)
            torch._foreach_add_(gradient, more, alpha=_FINISHING_WEIGHT)
        return gradient, row

    def review(self, log: Sequence[LogRow]) -> LogRow:
        since, is_last = len(log) - self._finishing, len(log) == self._steps
        if not is_last and (since < 0 or since % self._settings.check_every):
            return {}
        found = self._rows.check_all()
        if not is_last:
            return found
        found |= self._watched.check(self.trainable, self._settings)
        stopped = "steps" if found["rows_over"] or not found["within_floor"] else "target"
        return found | {"stopped": stopped, "kept_step": len(log)}
