"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tllm.ops.align.claims import SCORED_ROWS, accuracy_claim, log_probabilities
from tllm.ops.align.pairs import Pair, pair_examples
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example, Formatter, examples_digest
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.run import TrainingMethod, formatter
from tllm.ops.core.training.settings import Defaults, make_plan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel, Vector

_DEFAULTS = Defaults(lr=1e-6, batch_size=8, epochs=1, schedule="linear", fewest_steps=10)


def margins(log_ratios: Tensor, beta: float) -> Tensor:
    """β(chosen - rejected), from log π/π_start of the two by turns: [2n] -> [n]."""
    return beta * (log_ratios[0::2] - log_ratios[1::2])


def _both(pairs: Sequence[int]) -> list[int]:
    return [2 * pair + side for pair in pairs for side in (0, 1)]


class _Preferring(TrainStep):
    def __init__(
        self,
        trainable: TrainableModel,
        examples: Sequence[Example],
        start: Tensor,
        beta: float,
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__(trainable)
        self._examples, self._start, self._beta = examples, start, beta
        self._batch_size, self._seed = batch_size, seed

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        pairs = batch_at(step, len(self._examples) // 2, self._batch_size, self._seed)
        batch, start = [self._examples[row] for row in _both(pairs)], self._start[_both(pairs)]

        def loss(reading: ModelOutput) -> Tensor:
            found = margins(reading.sums() - start[reading.rows], self._beta)
            return -nn.functional.logsigmoid(found).sum() / len(pairs)

        value, gradient = self.trainable.gradient(batch, loss, together=2)
        return gradient, {"loss": value}


class DPO(TrainingMethod):
    """The starting model's log-probabilities are read once, so no second model is held."""

    def __init__(
        self,
        job: TrainingJob,
        pairs: Sequence[Pair],
        held_out: Sequence[Pair],
        beta: float,
        words: Formatter | None = None,
    ) -> None:
        words, self._beta, self._seed = words or formatter(job), beta, job.options.seed
        self._examples, self._pairs = pair_examples(words, [*pairs, *held_out]), len(pairs)
        self.plan = make_plan(job.settings, _DEFAULTS, job.checkpoint.architecture, len(pairs))
        self.settings = words.settings | {"beta": beta}
        self.data = examples_digest(self._examples)
        self.lessons = Lessons([chosen for chosen, _ in pairs])
        self.working_set = WorkingSet(self._examples, per_row=2)
        self.sizes = {"pairs": len(pairs)}

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        self._start = trainable.read(self._examples, task="Reading the starting model").sums()
        trained = self._examples[: 2 * self._pairs]
        size = self.plan.batch_size
        return _Preferring(trainable, trained, self._start, self._beta, size, self._seed)

    def observe_again(self, exact: Model) -> None:
        self._start = torch.tensor(log_probabilities(exact, self._examples))

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        numbers = range(len(self._examples) // 2)
        sets = {"": subsample(numbers[: self._pairs], SCORED_ROWS), "eval_": numbers[self._pairs :]}
        metrics, claims, private = {}, [], {}
        for name, rows in ((name, _both(pairs)) for name, pairs in sets.items() if pairs):
            examples, start = [self._examples[row] for row in rows], self._start[rows].cpu()
            now = log_probabilities(saved, examples)
            claim, file = accuracy_claim(name, examples, now, start.tolist())
            found = margins(torch.tensor(now) - start, self._beta)
            metrics[f"{name}loss"] = -nn.functional.logsigmoid(found).mean().item()
            metrics[f"{name}accuracy"], metrics[f"{name}margin"] = claim.value, found.mean().item()
            claims.append(claim)
            private.update(file)
        return Findings(metrics, claims, private=private)
