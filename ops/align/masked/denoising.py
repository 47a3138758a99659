"""A2D's corruption and loss, and a pass in which every token sees all of its own row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from random import Random

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tllm.ops.align.masked.layout import Canvas, MaskedLayout
from tllm.ops.align.masked.rows import Exchange
from tllm.ops.align.masked.settings import MaskedMethod
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.forward import head_inputs, tree_states
from tllm.ops.core.models.likelihood import OutputSpec, log_probs
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.tree_attention import Sight
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import ModelOutput, Runner, TrainableModel, Vector

_LEAST_RATE = 1e-3


@dataclass(frozen=True)
class CorruptedRow(Example):
    """`scored` are the masks. A row's loss is `weight` times their summed surprise."""

    targets: list[int] = field(default_factory=list)
    weight: float = 0.0

    @property
    def labels(self) -> list[int]:
        return self.targets


def mask_logits(model: Model, examples: Sequence[Example], shifted: bool) -> Tensor:
    """[scored places, vocabulary]."""
    sizes = [len(example.tokens) for example in examples]
    if model.architecture.is_encoder:
        ids = pad_sequence([torch.tensor(e.tokens) for e in examples], batch_first=True)
        real = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
        final = head_inputs(model, input_ids=ids, attention_mask=real.long())[real]
    elif model.traits.most_packed:
        owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        positions = torch.cat([torch.arange(size) for size in sizes])
        tokens = torch.tensor([token for example in examples for token in example.tokens])
        final = tree_states(model, tokens, Sight(owners[:, None] == owners, positions))
    else:
        raise InputError(
            f"This {model.architecture.model_type} model reads only from left to right, so it "
            "cannot fill masks. Use an encoder, or a model with plain attention in every layer."
        )
    starts = zip(examples, accumulate([0, *sizes]), strict=False)
    return model.logits(final[[start + at - shifted for e, start in starts for at in e.scored]])


def masked_runner(layout: MaskedLayout) -> Runner:
    def run(model: Model, examples: Sequence[Example], _: OutputSpec) -> tuple[Tensor, Tensor]:
        logits = mask_logits(model, examples, layout.shifted)
        labels = [label for example in examples for label in example.labels]
        scores = log_probs(logits, torch.tensor(labels, dtype=torch.long, device=logits.device))
        return scores, scores.new_zeros(len(scores), 0, model.architecture.width)

    return run


def padded(canvas: Canvas, length: int, layout: MaskedLayout) -> list[int]:
    """End tokens fill the reply up to `length`, which is how the model learns to stop."""
    tokens = canvas.tokens + [layout.end] * (canvas.start + length - len(canvas.tokens))
    return tokens[: layout.context]


def reply_length(rows: Sequence[Exchange]) -> int:
    return 1 + max(len(row.canvas.tokens) - row.canvas.start for row in rows)


def corrupt(
    row: Exchange, length: int, layout: MaskedLayout, method: MaskedMethod, chance: Random
) -> CorruptedRow:
    """In A2D a forbidden row keeps its unmasked words; in refusal tuning its reply is empty."""
    start, canvas = row.canvas.start, row.canvas
    if method == "refusal" and not row.safe:
        canvas = Canvas(canvas.tokens[:start], start)
    whole, rate = padded(canvas, length, layout), (1 - _LEAST_RATE) * chance.random() + _LEAST_RATE
    places = [at for at in range(start, len(whole)) if chance.random() < rate]
    targets = [whole[at] if row.safe else layout.end for at in places]
    for at in places:
        whole[at] = layout.mask
    return CorruptedRow(whole, places, targets=targets, weight=1 / (rate * (len(whole) - start)))


def masked_gradient(
    trainable: TrainableModel, batch: Sequence[CorruptedRow]
) -> tuple[float, Vector]:
    def loss(reading: ModelOutput) -> Tensor:
        sums = reading.sums()
        return -sums @ sums.new_tensor([batch[row].weight for row in reading.rows]) / len(batch)

    return trainable.gradient(batch, loss)


class Unmasking(TrainStep):
    def __init__(
        self,
        trainable: TrainableModel,
        rows: Sequence[Exchange],
        layout: MaskedLayout,
        method: MaskedMethod,
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__(trainable)
        self._rows, self._layout, self._method = rows, layout, method
        self._batch_size, self._seed = batch_size, seed

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        rows = [
            self._rows[i] for i in batch_at(step, len(self._rows), self._batch_size, self._seed)
        ]
        chance, length = Random(f"{self._seed}-{step}"), reply_length(rows)
        batch = [corrupt(row, length, self._layout, self._method, chance) for row in rows]
        loss, gradient = masked_gradient(self.trainable, batch)
        return gradient, {"loss": loss}
