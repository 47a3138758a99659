"""Ours: hold the model to what it was on ordinary text, which no retain set covers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel, Vector

_ROWS = 4  # a step


class KLRegularizer:
    """The mean of r²/2, where r is a token's log-probability less its first one.

    On the model's own samples this estimates the KL divergence from the starting model. Unlike
    cross-entropy, it gives the model no reason to learn those samples by heart.
    """

    def __init__(self, trainable: TrainableModel, text: Sequence[Example], seed: int) -> None:
        self._trainable, self._text, self._seed = trainable, text, seed
        self._start = trainable.read(text, task="Reading the model's samples").log_probs

    def gradient(self, step: int) -> tuple[float, Vector]:
        rows = batch_at(step, len(self._text), _ROWS, self._seed)
        batch = [self._text[row] for row in rows]
        tokens = sum(len(example.scored) for example in batch)

        def loss(reading: ModelOutput) -> Tensor:
            pairs = zip(reading.rows, reading.log_probs, strict=True)
            changes = torch.cat([now - self._start[rows[index]] for index, now in pairs])
            return changes.square().sum() / (2 * tokens)

        return self._trainable.gradient(batch, loss)
