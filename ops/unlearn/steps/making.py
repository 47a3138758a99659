"""The training step of each method, put together from its parts."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.parameters import tuned_layers
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.steps import TrainStep
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel
from tllm.ops.unlearn.inputs import UnlearnInputs
from tllm.ops.unlearn.settings import Recipe
from tllm.ops.unlearn.steps.distilling import DistillStep, rewind
from tllm.ops.unlearn.steps.gradients import UnlearnStep
from tllm.ops.unlearn.steps.holding import Held, rows_in
from tllm.ops.unlearn.steps.objectives import Misdirection, Objective, Unlikelihood
from tllm.ops.unlearn.steps.probe import train_probe
from tllm.ops.unlearn.steps.regularizer import KLRegularizer
from tllm.ops.unlearn.steps.remaining import RemainingRows
from tllm.ops.unlearn.steps.repselect import Adversary, repselect
from tllm.ops.unlearn.steps.stopping import EarlyStopping, Monitored
from tllm.ops.unlearn.steps.whitened import Rarity, WhitenedStep
from tllm.ops.unlearn.steps.whitening import kfac

_RETAINED_TOKENS, _TEXT_TOKENS = 24, 10  # scored in a step, for each forget row of it
_OPENING = 16  # the first token of a reply decides whether it declines
_SUBJECT_SHARE = 5  # one in this many of its rows is whitened against
_NEIGHBOUR_EPOCHS = 1.5
_RARITY_ROWS = 1024


@dataclass(frozen=True)
class Material:
    """What the steps read."""

    forget: Sequence[Example]
    replies: Mapping[int, Example]  # by forget row
    retain: Sequence[Example]
    text: Sequence[Example]  # the model's own samples
    taught: Sequence[Example]  # the other rows of the fine-tunes that are done again


def whitened_working_set(usual: WorkingSet, recipe: Recipe, shape: Architecture) -> WorkingSet:
    """Adam's two vectors give way to the whitened gradient, and to the factors."""
    wide = shape.mlp_width / shape.width
    factors = wide + 1 / wide if recipe.method == "kfac" else 0.5
    return replace(usual, per_row=3, vectors=usual.vectors - 1 + factors, logits=4)


def _some(examples: Sequence[Example], tokens: float) -> list[Example]:
    return subsample(examples, rows_in(tokens, examples)) if examples else []


class StepMaker:
    """What needs the whole model is done at once, and the rest in `make`."""

    def __init__(
        self,
        model: Model,
        request: UnlearnInputs,
        material: Material,
        plan: TrainPlan,
        options: RunOptions,
    ) -> None:
        self._request, self._material, self._plan, self._options = request, material, plan, options
        self._recipe, self._seed, shape = request.recipe, options.seed, model.architecture
        if request.earlier and plan.frozen_layers:
            raise InputError(
                "Facts in gated units keep the lowest layers from changing, so these cannot be "
                "rewound. Use another --method, or give --no-keep-claims and edit again."
            )
        if self._recipe.loss != "odds":
            return
        # A covariance needs about as many tokens as it has dimensions.
        names, tokens = tuned_layers(model.net, shape, plan), max(shape.mlp_width, 1024)
        forget, self._adversary = _some(material.forget, tokens), None
        if self._recipe.method == "repselect":
            self._adversary = Adversary(model, names, forget, self._seed)
            self._whiteners = repselect(model, names, forget, self._adversary)
        else:
            others = [*_some(material.retain, 2 * tokens), *_some(material.text, tokens)]
            # What the rows about one subject share is the subject, and that is to be found.
            sloped = [*forget[:: _SUBJECT_SHARE if request.drawn.subjects else 1], *others[::8]]
            del others[::8]
            self._whiteners = kfac(model, names, sloped, others)

    def make(
        self,
        trainable: TrainableModel,
        start: ModelOutput,
        target: float,
        watched: Monitored,
        details: dict[str, Any],
    ) -> TrainStep:
        """`start` is the reading of the forget set. `details` gets what there is to report."""
        material, recipe, plan, settings = (
            self._material,
            self._recipe,
            self._plan,
            self._request.settings,
        )
        rows = RemainingRows(
            trainable,
            material.forget,
            material.replies,
            start,
            target=target,
            margin=recipe.margin,
            # Some drawn questions fit a neighbour as well, and should not be declined at any cost.
            declining=0.7 if self._request.drawn.subjects else 0.9,
            batch_size=plan.batch_size,
            seed=self._seed,
        )
        if self._request.earlier:
            held = self._taught_again(trainable)
            rewind(trainable, self._request.earlier, self._options)
            return DistillStep(
                trainable,
                held,
                rows,
                Unlikelihood(recipe, None, rows.aim),
                watched,
                settings,
                plan.steps,
            )
        is_whitened = recipe.loss == "odds"
        watch = EarlyStopping(
            trainable,
            rows,
            watched,
            settings,
            plan.steps,
            steps_back=not is_whitened,
            fewest=self._fewest_steps(),
        )
        if is_whitened:
            rarity = Rarity(
                [*subsample(material.retain, _RARITY_ROWS), *material.text],
                echoes=not self._request.drawn.subjects,
            )
            adversary = self._adversary.active if self._adversary else nullcontext
            held = self._held(trainable)
            return WhitenedStep(trainable, watch, self._whiteners, held, rarity, adversary)
        regularizer = KLRegularizer(trainable, material.text, self._seed) if material.text else None
        objective = self._objective(trainable, rows.aim, details)
        return UnlearnStep(trainable, recipe, objective, watch, material.retain, regularizer)

    def _fewest_steps(self) -> int:
        """A subject is forgotten sooner than its neighbours are all seen to."""
        retain, plan = self._material.retain, self._plan
        if not (self._request.drawn.subjects and self._recipe.loss == "odds"):
            return 0
        epoch = len(retain) / rows_in(_RETAINED_TOKENS * plan.batch_size, retain)
        return min(round(_NEIGHBOUR_EPOCHS * epoch), plan.steps // 2)

    def _held(self, trainable: TrainableModel) -> list[Held]:
        material, recipe, plan = self._material, self._recipe, self._plan
        sets = (
            (material.retain, _RETAINED_TOKENS, recipe.retain_weight),
            (material.text, _TEXT_TOKENS, recipe.text_weight),
        )
        return [
            Held(
                trainable,
                rows,
                size=rows_in(tokens * plan.batch_size, rows),
                steps=plan.steps,
                seed=self._seed,
                weight=weight,
                opening=_OPENING if material.replies else 1,
            )
            for rows, tokens, weight in sets
            if rows and weight
        ]

    def _taught_again(self, trainable: TrainableModel) -> list[Held]:
        material, plan = self._material, self._plan
        sets = (([*material.retain, *material.taught], plan.batch_size), (material.text, 1))
        return [
            Held(trainable, rows, size=size, steps=plan.steps, seed=self._seed)
            for rows, size in sets
            if rows
        ]

    def _objective(
        self, trainable: TrainableModel, aim: float, details: dict[str, Any]
    ) -> Objective:
        recipe, material, probe = self._recipe, self._material, None
        if recipe.loss == "misdirection":
            return Misdirection(trainable, material.forget, recipe.layer or 0, self._seed)
        if recipe.probe_weight:
            probe = train_probe(
                trainable, material.forget, material.retain, recipe.layer, self._seed
            )
            details["probe"] = {"layer": probe.layer, "accuracy": probe.accuracy}
        return Unlikelihood(recipe, probe, aim)
