"""Two ways to ask what the model predicts once each subject's state is shifted.

`PackedPass` is the fast one. `PlainPass` runs whole sequences through the stock model, one at a
time, and is the reference that the fast one is tested and timed against.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tllm.ops.core.models.forward import Replay, Trace, shifting, tracing
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import pack
from tllm.ops.edit.matrices import OutputMatrix


@dataclass(frozen=True)
class ShiftedRow:
    """A sequence that takes subject `owner`'s shift at `at`; its last `scored` positions count."""

    tokens: list[int]
    at: int
    scored: int
    owner: int


class ShiftedPass(Protocol):
    keys: list[Tensor]  # [rows, m] for each layer, at the shifted position of the unshifted model
    states: Tensor  # [layers, rows, d] there
    operations: int  # floating-point operations in matrix products so far

    def logits(self, shifts: Tensor, rows: Sequence[int]) -> Tensor:
        """Shifts [layers, subjects, d] -> logits at these rows' scored positions, in order."""


def _operations(model: Model, first_block: int, tokens: int, scored: int) -> int:
    blocks = model.blocks[first_block:]
    per_token = sum(p.numel() for block in blocks for p in block.parameters() if p.dim() == 2)
    return 2 * (tokens * per_token + scored * int(model.net.get_output_embeddings().weight.numel()))


def _read(
    model: Model, found: Trace, layers: Sequence[int], nodes: list[int]
) -> tuple[list[Tensor], Tensor]:
    """Keys and states at the nodes, on the model's first device."""
    keys = [OutputMatrix(model, n).keys(found.keys[n][nodes]).to(model.device) for n in layers]
    states = torch.stack([found.states[n][nodes].float().to(model.device) for n in layers])
    return keys, states


class PackedPass:
    """Computes the lower blocks, and everything before the subject, only once."""

    def __init__(self, model: Model, rows: Sequence[ShiftedRow], layers: Sequence[int]) -> None:
        self._model, self._rows, self._layers = model, rows, layers
        tree = pack([row.tokens for row in rows], [(row.at, row.owner) for row in rows])
        self._live = [path[row.at :] for path, row in zip(tree.paths, rows, strict=True)]
        with tracing(model, layers) as found:
            self._replay = Replay(model, tree, layers[0])
        self.keys, self.states = _read(model, found, layers, [nodes[0] for nodes in self._live])
        self.operations = _operations(model, 0, len(tree.tokens), 0)

    def logits(self, shifts: Tensor, rows: Sequence[int]) -> Tensor:
        nodes = sorted({node for row in rows for node in self._live[row]})
        place = {node: index for index, node in enumerate(nodes)}
        owners = {place[self._live[row][0]]: self._rows[row].owner for row in rows}
        spread = shifts.new_zeros(len(shifts), len(nodes), shifts.shape[2])
        spread[:, list(owners)] = shifts[:, list(owners.values())]
        with shifting(self._model, dict(zip(self._layers, spread, strict=True))):
            final = self._replay(torch.tensor(nodes))
        scored = [place[n] for row in rows for n in self._live[row][-self._rows[row].scored :]]
        self.operations += _operations(self._model, self._layers[0], len(nodes), len(scored))
        if shifts.requires_grad:  # the backward pass stops short of the first shifted block
            self.operations += _operations(
                self._model, self._layers[0] + 1, len(nodes), len(scored)
            )
        return self._model.logits(final[scored])


class PlainPass:
    """No packing, no reuse, and logits at every position."""

    def __init__(self, model: Model, rows: Sequence[ShiftedRow], layers: Sequence[int]) -> None:
        self._model, self._rows, self._layers = model, rows, layers
        self.operations = 0
        read = []
        for row in rows:
            with torch.no_grad(), tracing(model, layers) as found:
                self._run(row)
            read.append(_read(model, found, layers, [row.at]))
        keys, states = zip(*read, strict=True)
        self.keys = list(map(torch.cat, zip(*keys, strict=True)))
        self.states = torch.cat(states, 1)

    def _run(self, row: ShiftedRow) -> Tensor:
        self.operations += _operations(self._model, 0, len(row.tokens), len(row.tokens))
        tokens = torch.tensor([row.tokens], device=self._model.device)
        logits: Tensor = self._model.net(input_ids=tokens, use_cache=False).logits[0, -row.scored :]
        return logits.float()

    def logits(self, shifts: Tensor, rows: Sequence[int]) -> Tensor:
        found = []
        for row in (self._rows[index] for index in rows):
            spread = shifts.new_zeros(len(shifts), len(row.tokens), shifts.shape[2])
            spread[:, row.at] = shifts[:, row.owner]
            with shifting(self._model, dict(zip(self._layers, spread, strict=True))):
                found.append(self._run(row))
            if shifts.requires_grad:
                length = len(row.tokens)
                self.operations += _operations(self._model, self._layers[0] + 1, length, length)
        return torch.cat(found)
