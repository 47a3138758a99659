"""The losses of each method on a forget batch and a retain batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from tllm.ops.core.models.likelihood import LOG_PROBS, OutputSpec
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.training.steps import cross_entropy
from tllm.ops.core.training.trainable import Loss, ModelOutput, TrainableModel
from tllm.ops.unlearn.settings import Recipe
from tllm.ops.unlearn.steps.probe import ForgetProbe

_PAST = 0.85  # of the aim; a row is pushed this far, so that later steps do not bring it back
_MOST_BOOST = 1e4


def npo(log_ratios: Tensor, beta: float) -> Tensor:
    """-(2/β) logsigmoid(-βr), where r = log π/π_start summed over an answer."""
    return -2 / beta * nn.functional.logsigmoid(-beta * log_ratios)


@dataclass(frozen=True)
class Term:
    """A loss, and what it needs from the model."""

    loss: Loss
    wanted: OutputSpec = LOG_PROBS


class Objective(Protocol):
    def forget(self, batch: Sequence[Example], start: Tensor) -> Term:
        """`start` is each example's log-probability under the starting model."""

    def retain(self, batch: Sequence[Example]) -> Term: ...


class Unlikelihood:
    """NPO, SimNPO or gradient ascent, with PRISM's probe if there is one.

    Each row's loss is the published one, times a weight that is ours: see `_weights`.
    """

    def __init__(self, recipe: Recipe, probe: ForgetProbe | None, aim: float) -> None:
        self._recipe, self._probe, self._aim = recipe, probe, aim

    def _losses(self, reading: ModelOutput, start: Tensor, batch: Sequence[Example]) -> Tensor:
        recipe, sums = self._recipe, reading.sums()
        if recipe.loss == "npo":
            return npo(sums - start[reading.rows], recipe.beta) / len(batch)
        if recipe.loss == "simnpo":  # its margin puts the bend of the sigmoid at the aim
            means = torch.stack([row.mean() for row in reading.log_probs])
            return npo(means - math.log(max(self._aim, 1e-30)), recipe.beta) / len(batch)
        return sums / sum(len(example.scored) for example in batch)

    def _weights(self, reading: ModelOutput, start: Tensor, batch: Sequence[Example]) -> Tensor:
        """Nothing for a row that is done, and more for one whose gradient would vanish.

        That happens to log p as p nears 1, and to NPO long before a long answer reaches the aim.
        """
        chances = torch.stack([row.detach().mean().exp() for row in reading.log_probs])
        weights = (0.5 / (1 - chances).clamp(min=0)).clamp(min=1)
        if self._recipe.loss == "npo":
            change = reading.sums().detach() - start[reading.rows]
            slopes = 2 * torch.sigmoid(self._recipe.beta * change) / len(batch)
            ascent = 1 / sum(len(example.scored) for example in batch)
            weights *= (ascent / slopes).clamp(min=1)
        return weights.clamp(max=_MOST_BOOST) * (chances > _PAST * self._aim)

    def forget(self, batch: Sequence[Example], start: Tensor) -> Term:
        recipe, probe = self._recipe, self._probe

        def loss(reading: ModelOutput) -> Tensor:
            total = (
                self._losses(reading, start, batch) * self._weights(reading, start, batch)
            ).sum()
            return (
                total + recipe.probe_weight * probe.loss(reading) / len(batch) if probe else total
            )

        return Term(loss, OutputSpec(layers=(probe.layer,)) if probe else LOG_PROBS)

    def retain(self, batch: Sequence[Example]) -> Term:
        return Term(cross_entropy(batch))


class Misdirection:
    """RMU: send one layer's forget states to a random vector, and hold its retain states still.

    The vector is as long as a typical state, and errors are in units of that length, so one
    setting suits every model.
    """

    def __init__(
        self, trainable: TrainableModel, forget: Sequence[Example], layer: int, seed: int
    ) -> None:
        self._trainable, self._start = trainable, trainable.copy()
        self._wanted = OutputSpec(log_probs=False, layers=(layer,))
        states = torch.cat(list(trainable.read(subsample(forget, 16), self._wanted).states))
        self._length = float(states.norm(dim=2).median())
        direction = torch.rand(states.shape[2], generator=torch.Generator().manual_seed(seed))
        self.vector = (direction / direction.norm() * self._length).to(states)

    def forget(self, batch: Sequence[Example], start: Tensor) -> Term:
        return self._towards(batch, [self.vector] * len(batch))

    def retain(self, batch: Sequence[Example]) -> Term:
        with self._trainable.restoring():
            self._trainable.assign(self._start)
            before = self._trainable.read(batch, self._wanted).states
        return self._towards(batch, before)

    def _towards(self, batch: Sequence[Example], goals: Sequence[Tensor]) -> Term:
        scale = sum(len(example.scored) for example in batch) * self._length**2

        def loss(reading: ModelOutput) -> Tensor:
            pairs = zip(reading.rows, reading.states, strict=True)
            return torch.cat([states - goals[row] for row, states in pairs]).square().sum() / scale

        return Term(loss, self._wanted)
