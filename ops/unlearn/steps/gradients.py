"""One AdamW step of unlearning. With all its parts on, this is PRISM (arXiv 2509.23362)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.steps import LogRow, TrainStep, cross_entropy
from tllm.ops.core.training.trainable import TrainableModel, Vector
from tllm.ops.unlearn.settings import Projection, Recipe
from tllm.ops.unlearn.steps.objectives import Objective, Term
from tllm.ops.unlearn.steps.regularizer import KLRegularizer
from tllm.ops.unlearn.steps.stopping import REPAIRING, EarlyStopping

_EPSILON = 1e-6


def shares_along(overlaps: Tensor, squares: Tensor, projection: Projection) -> Tensor:
    """How much of g_r to take out of g_f, from ⟨g_f, g_r⟩ and ‖g_r‖² of each tensor."""
    if projection == "global":
        return (overlaps.sum() / (squares.sum() + _EPSILON)).expand_as(overlaps)
    return overlaps / (squares + _EPSILON)


class UnlearnStep(TrainStep):
    def __init__(
        self,
        trainable: TrainableModel,
        recipe: Recipe,
        objective: Objective,
        watch: EarlyStopping,
        retain: Sequence[Example],
        regularizer: KLRegularizer | None = None,
    ) -> None:
        super().__init__(trainable)
        self._recipe, self._objective, self._watch = recipe, objective, watch
        self._rows, self._retain, self._regularizer = watch.rows, retain, regularizer
        self.kept = watch.kept

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        recipe = self._recipe
        gradient, row = self._repair(step) if self.kept.get(REPAIRING) else self._unlearn(step)
        row["loss"] = row.get("forget_loss", 0) + recipe.retain_weight * row["retain_loss"]
        # At the start the KL term's gradient is rounding noise, which Adam would turn into a step.
        if self._regularizer and step:
            row["text_loss"], holding = self._regularizer.gradient(step)
            row["loss"] += recipe.text_weight * row["text_loss"]
            torch._foreach_add_(gradient, holding, alpha=recipe.text_weight)
        return gradient, row

    def _unlearn(self, step: int) -> tuple[Vector, LogRow]:
        recipe, trainable = self._recipe, self.trainable
        rows = self._rows.batch(step)
        batch = [self._rows.examples[row] for row in rows]
        term = self._objective.forget(batch, self._rows.start[rows])
        forget_loss, gradient = self._sharpness_aware(batch, term)
        retain_loss, retaining = self._retaining(step)
        weights = torch.full([len(gradient)], recipe.retain_weight, dtype=torch.float64)
        if recipe.projection != "none":
            products = trainable.dots(gradient, retaining), trainable.dots(retaining, retaining)
            weights -= shares_along(*products, recipe.projection).cpu()
        for total, part, weight in zip(gradient, retaining, weights.tolist(), strict=True):
            total.add_(part, alpha=weight)
        row = {"forget_loss": forget_loss, "retain_loss": retain_loss}
        if replies := self._rows.replies_to(rows):
            del retaining
            row["reply_loss"], declining = trainable.gradient(replies, cross_entropy(replies))
            torch._foreach_add_(gradient, declining, alpha=recipe.retain_weight)
        return gradient, row

    def _repair(self, step: int) -> tuple[Vector, LogRow]:
        loss, gradient = self._retaining(step)
        torch._foreach_mul_(gradient, self._recipe.retain_weight)
        return gradient, {"retain_loss": loss}

    def _retaining(self, step: int) -> tuple[float, Vector]:
        rows = batch_at(step, len(self._retain), self._rows.batch_size, self._rows.seed + 1)
        batch = [self._retain[row] for row in rows]
        term = self._objective.retain(batch)
        return self.trainable.gradient(batch, term.loss, term.wanted)

    def _sharpness_aware(self, batch: Sequence[Example], term: Term) -> tuple[float, Vector]:
        """The loss at θ, and the gradient at θ + rho ∇/‖∇‖ on the same batch."""
        trainable, rho = self.trainable, self._recipe.rho
        loss, gradient = trainable.gradient(batch, term.loss, term.wanted)
        if not rho or not (norm := trainable.norm(gradient)):
            return loss, gradient
        with trainable.restoring():
            torch._foreach_add_(trainable.weights, gradient, alpha=rho / norm)
            del gradient
            return loss, trainable.gradient(batch, term.loss, term.wanted)[1]

    def review(self, log: Sequence[LogRow]) -> LogRow:
        return self._watch.review(log)
