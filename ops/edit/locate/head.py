"""Predictions under a change to the last output matrix, without running a block again."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import final_states, recording, shifting, tracing
from tllm.ops.core.models.matmul import linear
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Pack, Tokens, batches, pack
from tllm.ops.core.models.probing import agree, probe_sequences
from tllm.ops.core.models.scoring import mean_loss
from tllm.ops.edit.assumptions import noise
from tllm.ops.edit.locate.last_steps import last_steps
from tllm.ops.edit.matrices import OutputMatrix
from tllm.ops.edit.placement import pack_nodes, room_for
from tllm.ops.edit.settings import last_layer

WHOLE_VOCABULARY_ROWS = 256  # at a time


@dataclass(frozen=True)
class HeadFeatures:
    """The last layer at some positions: final = tail(rest + gains · norm(values + Δ keys))."""

    keys: Tensor  # [rows, m]
    values: Tensor  # [rows, d]
    rest: Tensor  # [rows, d]
    gains: Tensor  # [rows, 1]


class Head:
    """The way from the last matrix's output to logits.

    Where more follows that matrix than `HeadFeatures` can say, such as experts after attention,
    it is not `exact`: it is right only near the weights with which the features were read.
    """

    def __init__(self, model: Model, keys_from: int | None = None) -> None:
        """With `keys_from`, that layer's change is taken to reach the last sum unaltered."""
        self.model, self._layer = model, last_layer(model.architecture)
        self._keyed = self._layer if keys_from is None else keys_from
        self._last, self.matrix = (OutputMatrix(model, n) for n in (self._layer, self._keyed))
        steps = last_steps(model, self._layer)
        self._tail, self._norm = steps.tail, steps.norm
        for self._scaled in (False, True):
            self.exact = self._predicts_a_shift()
            if self.exact:
                break

    @torch.no_grad()
    def _predicts_a_shift(self) -> bool:
        tree = pack(probe_sequences(self.model)[:1])
        at = self._read(tree, tree.paths[0], keyed=False)
        # As large as the state, so that no error can hide below rounding.
        sizes = at.rest.square().mean(1, keepdim=True).sqrt()
        shift = noise(*at.rest.shape).to(sizes) * sizes
        with shifting(self.model, {self._layer: shift}):
            final = final_states(self.model, tree)
        return agree([self._final(at, slice(None), shift).to(final)], [final], self._last.dtype)

    def _read(self, tree: Pack, nodes: list[int], *, keyed: bool) -> HeadFeatures:
        model, layer, device = self.model, self._layer, self._last.device
        size = len(tree.tokens), model.architecture.width
        nudges = (
            {layer: torch.zeros(size, device=device, requires_grad=True)} if self._scaled else {}
        )
        with (
            torch.set_grad_enabled(self._scaled),
            shifting(model, nudges),
            recording(self._tail[:1]) as entering,
            tracing(model, [layer, self._keyed]) as found,
        ):
            final = final_states(model, tree)
            sums = entering.get(0, final)[nodes].float().to(device)
            values = found.values[layer][nodes].detach().requires_grad_(self._scaled)
            normed = self._norm(values).float()
        gains = torch.ones(len(nodes), 1, device=device)
        if self._scaled:  # the multiple of the norm's slope that is nearest to the real one
            direction = noise(*sums.shape).to(device)
            real = torch.autograd.grad(sums, nudges[layer], direction)[0][nodes]
            assumed = torch.autograd.grad(normed, values, direction)[0].float()
            gains = ((real * assumed).sum(1) / assumed.square().sum(1))[:, None]
        keys = self.matrix.keys(found.keys[self._keyed][nodes]) if keyed else gains[:, :0]
        return HeadFeatures(keys, values.detach().float(), (sums - gains * normed).detach(), gains)

    @torch.no_grad()
    def features(
        self, sequences: Sequence[Tokens], counts: Sequence[int], task: str, *, keyed: bool = True
    ) -> HeadFeatures:
        """One row for each of a sequence's last `count` positions, in order."""
        width, ends = self.model.architecture.width, torch.tensor(counts).cumsum(0).tolist()
        sizes = (self.matrix.inputs * keyed, width, width, 1)
        place = room_for(self._last.device, ends[-1] * sum(sizes))
        parts = [torch.zeros(ends[-1], size, device=place) for size in sizes]

        def record(batch: Sequence[int]) -> None:
            tree = pack([sequences[i] for i in batch])
            nodes = [
                n for i, path in zip(batch, tree.paths, strict=True) for n in path[-counts[i] :]
            ]
            rows = [row for i in batch for row in range(ends[i] - counts[i], ends[i])]
            found = self._read(tree, nodes, keyed=keyed)
            for part, own in zip(parts, vars(found).values(), strict=True):
                part[rows] = own.to(place)

        run_batches(record, batches(sequences, pack_nodes(self.model)), task)
        return HeadFeatures(*parts)

    def _final(self, at: HeadFeatures, rows: slice, shift: Tensor | None) -> Tensor:
        device, dtype = self._last.device, self._last.dtype
        values = at.values[rows] if shift is None else at.values[rows] + shift.to(at.values)
        added = self._norm(values.to(device, dtype))
        added = added * at.gains[rows].to(added) if self._scaled else added
        state: Tensor = at.rest[rows].to(added) + added
        for module in self._tail:
            state = module(state.to(next(module.parameters(), state).device))
        return state

    def logits(
        self, at: HeadFeatures, rows: slice, shift: Tensor | None, tokens: Tensor | None
    ) -> Tensor:
        return self.model.logits(self._final(at, rows, shift), tokens)

    def all_logits(self, at: HeadFeatures, rows: slice, update: Tensor | None) -> Tensor:
        shift = None if update is None else linear(at.keys[rows].to(update), update)
        return self.logits(at, rows, shift, None)


class TextLoss:
    """What a change to the last matrix adds to the loss on some text, read on first use."""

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
        if not self._head.exact:
            with nullcontext() if update is None else self._head.matrix.changed_by(update):
                return mean_loss(self._head.model, self._windows)
        total = 0.0
        for rows in chunks(0, len(self._labels), WHOLE_VOCABULARY_ROWS):
            logits = self._head.all_logits(self._features, rows, update)
            labels = self._labels[rows].to(logits.device)
            total += nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        return total / len(self._labels)


def chunks(start: int, end: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, end)) for first in range(start, end, size)]
