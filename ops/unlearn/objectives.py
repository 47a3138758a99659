"""The losses of each method on a forget batch and a retain batch."""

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
from tllm.ops.unlearn.probe import ForgetProbe
from tllm.ops.unlearn.settings import Recipe

_SIMNPO_WEIGHT = 0.125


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
    """NPO, SimNPO or gradient ascent, with PRISM's probe if there is one."""

    def __init__(self, recipe: Recipe, probe: ForgetProbe | None) -> None:
        self._recipe, self._probe = recipe, probe

    def forget(self, batch: Sequence[Example], start: Tensor) -> Term:
        recipe, probe, likelihood = self._recipe, self._probe, cross_entropy(batch)

        def loss(reading: ModelOutput) -> Tensor:
            if recipe.loss == "npo":
                total = npo(reading.sums() - start[reading.rows], recipe.beta).sum() / len(batch)
            elif recipe.loss == "simnpo":
                means = torch.stack([row.mean() for row in reading.log_probs])
                total = _SIMNPO_WEIGHT * npo(means, recipe.beta).sum() / len(batch)
            else:
                total = -likelihood(reading)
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
