"""One step of unlearning. With all its parts on, this is PRISM (arXiv 2509.23362)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.steps import Row, Rule
from tllm.ops.core.training.trainable import Trainee, Vector
from tllm.ops.unlearn.objectives import Objective, Term
from tllm.ops.unlearn.regularizer import Leash
from tllm.ops.unlearn.settings import Projection, Recipe
from tllm.ops.unlearn.stopping import REPAIRING, Watch

_EPSILON = 1e-6


def shares_along(overlaps: Tensor, squares: Tensor, projection: Projection) -> Tensor:
    """How much of g_r to take out of g_f, from ⟨g_f, g_r⟩ and ‖g_r‖² of each tensor."""
    if projection == "global":
        return (overlaps.sum() / (squares.sum() + _EPSILON)).expand_as(overlaps)
    return overlaps / (squares + _EPSILON)


class Forgetting(Rule):
    def __init__(
        self,
        trainee: Trainee,
        recipe: Recipe,
        objective: Objective,
        watch: Watch,
        sets: tuple[Sequence[Example], Sequence[Example]],
        start: Tensor,
        batch_size: int,
        seed: int,
        leash: Leash | None = None,
    ) -> None:
        """`sets` are forget and retain; `start`, each forget example's first log-probability."""
        super().__init__(trainee)
        self._recipe, self._objective, self._watch, self._leash = recipe, objective, watch, leash
        self._forget, self._retain = sets
        self._start, self._batch_size, self._seed = start, batch_size, seed

    def gradient(self, step: int) -> tuple[Vector, Row]:
        recipe = self._recipe
        gradient, row = self._repair(step) if self.kept.get(REPAIRING) else self._unlearn(step)
        row["loss"] = row.get("forget_loss", 0) + recipe.retain_weight * row["retain_loss"]
        # At the start the leash's gradient is rounding noise, which Adam would turn into a step.
        if self._leash and step:
            row["text_loss"], holding = self._leash.gradient(step)
            row["loss"] += recipe.text_weight * row["text_loss"]
            torch._foreach_add_(gradient, holding, alpha=recipe.text_weight)
        return gradient, row

    def _unlearn(self, step: int) -> tuple[Vector, Row]:
        recipe, trainee = self._recipe, self.trainee
        rows = batch_at(step, len(self._forget), self._batch_size, self._seed)
        batch = [self._forget[row] for row in rows]
        term = self._objective.forget(batch, self._start[rows])
        forget_loss, gradient = self._sharpness_aware(batch, term)
        retain_loss, retaining = self._retaining(step)
        weights = torch.full([len(gradient)], recipe.retain_weight, dtype=torch.float64)
        if recipe.projection != "none":
            products = trainee.dots(gradient, retaining), trainee.dots(retaining, retaining)
            weights -= shares_along(*products, recipe.projection).cpu()
        for total, part, weight in zip(gradient, retaining, weights.tolist(), strict=True):
            total.add_(part, alpha=weight)
        return gradient, {"forget_loss": forget_loss, "retain_loss": retain_loss}

    def _repair(self, step: int) -> tuple[Vector, Row]:
        loss, gradient = self._retaining(step)
        torch._foreach_mul_(gradient, self._recipe.retain_weight)
        return gradient, {"retain_loss": loss}

    def _retaining(self, step: int) -> tuple[float, Vector]:
        rows = batch_at(step, len(self._retain), self._batch_size, self._seed + 1)
        batch = [self._retain[row] for row in rows]
        term = self._objective.retain(batch)
        return self.trainee.gradient(batch, term.loss, term.wanted)

    def _sharpness_aware(self, batch: Sequence[Example], term: Term) -> tuple[float, Vector]:
        """The loss at θ, and the gradient at θ + rho ∇/‖∇‖ on the same batch."""
        trainee, rho = self.trainee, self._recipe.rho
        loss, gradient = trainee.gradient(batch, term.loss, term.wanted)
        if not rho or not (norm := trainee.norm(gradient)):
            return loss, gradient
        with trainee.restoring():
            torch._foreach_add_(trainee.weights, gradient, alpha=rho / norm)
            del gradient
            return loss, trainee.gradient(batch, term.loss, term.wanted)[1]

    def review(self, log: Sequence[Row]) -> Row:
        return self._watch.review(log, self.kept)
