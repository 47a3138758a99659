"""What a training method gives the loop, and the plainest one: supervised fine-tuning."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from tllm.ops.core.models.likelihood import OutputSpec
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.settings import Defaults
from tllm.ops.core.training.trainable import Loss, ModelOutput, TrainableModel, Vector

LogRow = dict[str, Any]  # one step's line in the log
Descent = Callable[[Vector, LogRow], Vector]  # a gradient and its row -> what to subtract
SFT_DEFAULTS = Defaults(lr=2e-5, batch_size=8, epochs=3, schedule="linear")


class TrainStep(ABC):
    """A gradient for each step. It may depend only on the step, the weights, `kept` and the log,
    which is what lets a resumed run match an unbroken one."""

    descent: Descent | None = None  # an update rule of its own, in place of AdamW

    def __init__(self, trainable: TrainableModel) -> None:
        self.trainable = trainable
        self.kept: dict[str, Tensor] = {}  # saved and restored with the weights

    @abstractmethod
    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        """What to hand the optimiser, and figures for the log, among them `loss`."""

    def review(self, log: Sequence[LogRow]) -> LogRow:
        """More figures, once the step in the log's last row is made. A `stopped` ends training."""
        return {}

    def exhausted(self) -> bool:
        """Whether no further step may be taken."""
        return False

    def workload(self) -> LogRow:
        """Running totals. The log gets each step's part of them."""
        return {"tokens": self.trainable.tokens_seen, "seconds": time.perf_counter()}


def cross_entropy(examples: Sequence[Example]) -> Loss:
    """Mean NLL over the batch's scored tokens."""
    tokens = sum(len(example.scored) for example in examples)
    return lambda reading: -reading.sums().sum() / tokens


def soft_gradient(
    trainable: TrainableModel,
    examples: Sequence[Example],
    teacher: Sequence[Tensor],
    temperature: float,
) -> tuple[float, Vector]:
    """Of T²·KL(teacher ‖ model) a token, at temperature T. `teacher` holds logits, by example."""
    tokens = sum(len(example.scored) for example in examples)

    def loss(reading: ModelOutput) -> Tensor:
        wanted, found = (
            (torch.cat(list(logits)) / temperature).log_softmax(1)
            for logits in ([teacher[row] for row in reading.rows], reading.log_probs)
        )
        return temperature**2 * kl_div(found, wanted, reduction="sum", log_target=True) / tokens

    return trainable.gradient(examples, loss, OutputSpec(whole=True))


class SFTStep(TrainStep):
    """Supervised fine-tuning."""

    def __init__(
        self, trainable: TrainableModel, examples: Sequence[Example], batch_size: int, seed: int
    ) -> None:
        super().__init__(trainable)
        self._examples, self._batch_size, self._seed = examples, batch_size, seed

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        rows = batch_at(step, len(self._examples), self._batch_size, self._seed)
        batch = [self._examples[row] for row in rows]
        loss, gradient = self.trainable.gradient(batch, cross_entropy(batch))
        return gradient, {"loss": loss}
