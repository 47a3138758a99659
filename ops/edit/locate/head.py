"""Predictions under a change to the last MLP, without running a block again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import final_states, recording, tracing
from tllm.ops.core.models.matmul import linear
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, Tokens, batches, pack
from tllm.ops.edit.locate.last_steps import last_steps

WHOLE_VOCABULARY_ROWS = 256  # at a time


@dataclass(frozen=True)
class HeadFeatures:
    """The last layer at some positions: final = tail(rest + norm(values + Δ keys))."""

    keys: Tensor  # [rows, m]
    values: Tensor  # [rows, d]
    rest: Tensor  # [rows, d]


class Head:
    """The way from the last MLP's output to logits."""

    def __init__(self, model: Model, keys_from: int | None = None) -> None:
        """With `keys_from`, that layer's change is taken to reach the last sum unaltered."""
        steps = last_steps(model)
        self._model, self._tail, self._norm = model, steps.tail, steps.norm
        self._layer = model.architecture.depth - 1
        self._keyed = self._layer if keys_from is None else keys_from

    @torch.no_grad()
    def features(
        self, sequences: Sequence[Tokens], counts: Sequence[int], task: str
    ) -> HeadFeatures:
        """One row for each of a sequence's last `count` positions, in order."""
        shape, ends = self._model.architecture, torch.tensor(counts).cumsum(0).tolist()
        sizes = (shape.mlp_width, shape.width, shape.width)
        keys, values, rest = (torch.zeros(ends[-1], size) for size in sizes)

        def record(batch: Sequence[int]) -> None:
            tree, layers = pack([sequences[i] for i in batch]), [self._layer, self._keyed]
            with recording(self._tail[:1]) as sums, tracing(self._model, layers) as found:
                final_states(self._model, tree)
            nodes = [
                n for i, path in zip(batch, tree.paths, strict=True) for n in path[-counts[i] :]
            ]
            rows = [row for i in batch for row in range(ends[i] - counts[i], ends[i])]
            output = found.values[self._layer][nodes]
            keys[rows] = found.keys[self._keyed][nodes].float().cpu()
            values[rows] = output.float().cpu()
            rest[rows] = sums[0][nodes].float().cpu() - self._norm(output).float().cpu()

        run_batches(record, batches(sequences, PACK_NODES), task)
        return HeadFeatures(keys, values, rest)

    def logits(
        self, at: HeadFeatures, rows: slice, shift: Tensor | float, tokens: Tensor | None
    ) -> Tensor:
        like = self._model.matrix(self._layer)
        state = at.rest[rows].to(like) + self._norm((at.values[rows] + shift).to(like))
        for module in self._tail:
            state = module(state)
        return self._model.logits(state, tokens)

    def all_logits(self, at: HeadFeatures, rows: slice, update: Tensor | None) -> Tensor:
        return self.logits(at, rows, 0.0 if update is None else linear(at.keys[rows], update), None)


class TextLoss:
    """What a change to the last MLP adds to the loss on some text, which is read on first use."""

    def __init__(self, head: Head, windows: Sequence[Tokens]) -> None:
        self._head, self._windows = head, windows
        self._labels = torch.tensor([token for window in windows for token in window[1:]])

    def rise(self, update: Tensor) -> float:
        """Nats a token."""
        return self._loss(update) - self._unchanged

    @cached_property
    def _features(self) -> HeadFeatures:
        inputs = [window[:-1] for window in self._windows]
        return self._head.features(inputs, list(map(len, inputs)), "Tuning text")

    @cached_property
    def _unchanged(self) -> float:
        return self._loss(None)

    @torch.no_grad()
    def _loss(self, update: Tensor | None) -> float:
        total = 0.0
        for rows in chunks(0, len(self._labels), WHOLE_VOCABULARY_ROWS):
            logits = self._head.all_logits(self._features, rows, update)
            labels = self._labels[rows].to(logits.device)
            total += nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        return total / len(self._labels)


def chunks(start: int, end: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, end)) for first in range(start, end, size)]
