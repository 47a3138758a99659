"""Training on clean, noisy and unrelated prompts, with fresh noise at every step."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from tllm.ops.align.noise import losses
from tllm.ops.align.noise.claims import accuracy_claim
from tllm.ops.align.noise.items import SUPPLIED, Item, Noiser, label_sets
from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.align.noise.tolerance import answer_all, by_kind, summary
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.likelihood import OutputSpec
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.run import TrainingMethod, formatter
from tllm.ops.core.training.settings import Defaults, TrainPlan, make_plan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel, Vector
from tllm.ops.core.uncertainty import uncertainty, values

_DEFAULTS = Defaults(lr=1e-5, batch_size=8, epochs=1, schedule="linear", fewest_steps=30)


class Denoising(TrainStep):
    def __init__(
        self,
        trainable: TrainableModel,
        items: Sequence[Item],
        noiser: Noiser,
        plan: TrainPlan,
        seed: int,
    ) -> None:
        super().__init__(trainable)
        self._items, self._noiser, self._plan, self._seed = items, noiser, plan, seed

    def _pair(self, item: Item, chance: Random) -> list[Example]:
        noiser = self._noiser
        kind = SUPPLIED if item.noisy else chance.choice(noiser.settings.kinds)
        clean = noiser.example(item, closed=True)
        noisy = noiser.example(noiser.noisy(item, kind, chance), closed=True, fallback=item)
        return [clean, noiser.answering(noisy, clean)]

    def _unit(self, item: Item, chance: Random, settings: NoiseSettings) -> list[Example]:
        """The examples that one row's loss reads."""
        pair = self._pair(item, chance)
        if not settings.contrasts:
            return pair[: 1 if settings.loss == "sft" else 2]
        other = chance.choice([other for other in self._items if other.task != item.task])
        if settings.loss == "released":
            return pair + self._pair(other, chance)
        return [*pair, self._noiser.answering(self._noiser.example(other, closed=True), pair[0])]

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        rows = batch_at(step, len(self._items), self._plan.batch_size, self._seed)
        settings = self._noiser.settings.at(step / self._plan.steps)
        units = [
            self._unit(self._items[row], Random(f"{self._seed}-{step}-{row}"), settings)
            for row in rows
        ]
        batch, size = [example for unit in units for example in unit], len(units[0])
        tokens = sum(len(unit[0].scored) for unit in units)

        def share(found: Sequence[Tensor], unit: Sequence[Example]) -> Tensor:
            if settings.loss == "released":
                return losses.released(found, [example.labels for example in unit]) / len(units)
            total = losses.token_losses(found, unit[0].labels, settings).sum()
            return total / (len(units) if settings.loss == "published" else tokens)

        def loss(reading: ModelOutput) -> Tensor:
            parts = [
                share(reading.log_probs[at : at + size], units[reading.rows[at] // size])
                for at in range(0, len(reading.rows), size)
            ]
            return torch.stack(parts).sum()

        value, gradient = self.trainable.gradient(batch, loss, OutputSpec(whole=True), size)
        return gradient, {"loss": value}


class NoiseTolerance(TrainingMethod):
    """`split` tells how the held-out rows were taken from the data, if they were."""

    def __init__(
        self,
        job: TrainingJob,
        settings: NoiseSettings,
        items: Sequence[Item],
        held_out: Sequence[Item],
        split: int | None,
    ) -> None:
        words, self._seed = formatter(job), job.options.seed
        self._items, self._held_out, self._split = items, held_out, split
        self._noiser = Noiser(words, settings, label_sets([*items, *held_out]))
        examples = [self._noiser.example(item, closed=True) for item in [*items, *held_out]]
        self.plan = make_plan(job.settings, _DEFAULTS, job.checkpoint.architecture, len(items))
        self.settings = words.settings | settings.model_dump()
        self.lessons = Lessons([item.sample for item in items])
        self.working_set = WorkingSet(examples, per_row=2 + settings.contrasts, logits=5)
        self.data = [[e.tokens for e in examples], [(item.task, item.noisy) for item in items]]
        tasks = len({item.task for item in items})
        self.sizes = {"examples": len(items), "held_out": len(held_out), "tasks": tasks}

    def observe(self, model: Model) -> None:
        self._before = answer_all(model, self._noiser, self._held_out, self._seed)

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        return Denoising(trainable, self._items, self._noiser, self.plan, self._seed)

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        after = answer_all(saved, self._noiser, self._held_out, self._seed)
        found = summary(after) | {f"{k}_before": v for k, v in summary(self._before).items()}
        table = [
            {"noise": kind, "model": when} | figures[kind]
            for kind in by_kind(after)
            for when, figures in (("before", by_kind(self._before)), ("after", by_kind(after)))
        ]
        claim = accuracy_claim(found["noisy_accuracy"], self._split)
        return Findings(values(found), [claim], {"table": table} | uncertainty(found))
