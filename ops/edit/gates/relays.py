"""Relays: a unit for each fact in some later layers, which fires where its gate opened."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import mlp_inputs, shifting
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, batches, pack
from tllm.ops.edit.gates.replies import Dialogue
from tllm.ops.edit.gates.router import STEEPNESS
from tllm.ops.edit.gates.separating import indicator, separate
from tllm.ops.edit.gates.units import Units
from tllm.ops.edit.placement import pack_nodes, room_for

Opened = tuple[Tokens, dict[int, int]]  # a conversation, and whose gate is open at which position
_OTHER_TOKENS, _NEAREST = 12_000, 1500


def _opened(views: Sequence[Sequence[Dialogue]]) -> list[Opened]:
    """Replies are kept only where a later turn follows, which saves reading them each time."""
    return [
        (
            d.tokens if d.calm else d.tokens[: d.at + 1],
            {d.at: fact} | dict([d.earlier] if d.earlier else []),
        )
        for view in views
        for fact, d in enumerate(view)
    ]


def _read(
    model: Model, layers: Sequence[int], values: Tensor, conversations: Sequence[Opened]
) -> tuple[Tensor, ...]:
    """Inputs [layers, rows, d] at open gates, their facts, and inputs elsewhere."""
    sequences = [tokens for tokens, _ in conversations]
    groups = list(batches(sequences, pack_nodes(model)))
    rows = sum(len(gates) for _, gates in conversations) + 2 * _OTHER_TOKENS
    place = room_for(model.device, 2 * rows * values[0].numel())

    def read(batch: Sequence[int]) -> tuple[Tensor, ...]:
        gates = [conversations[i][1] for i in batch]
        tree = pack(
            [sequences[i] for i in batch], [min(g.items(), default=(-1, -1)) for g in gates]
        )
        facts = {
            p[at]: fact for p, g in zip(tree.paths, gates, strict=True) for at, fact in g.items()
        }
        shifts = values.new_zeros(len(tree.tokens), *values.shape[1:])
        shifts[list(facts)] = values[list(facts.values())]
        with shifting(model, dict(zip(layers, shifts.unbind(1), strict=True))):
            inputs = torch.stack(list(mlp_inputs(model, tree, layers).values()))
        shut = [path[-1] for path, g in zip(tree.paths, gates, strict=True) if not g]
        stride = 1 + len(tree.tokens) * len(groups) // _OTHER_TOKENS
        rest = sorted({*range(0, len(tree.tokens), stride), *shut} - set(facts))
        on, off = inputs[:, list(facts)].to(place), inputs[:, rest].to(place)
        return on, torch.tensor(list(facts.values())).long(), off

    found = run_batches(read, groups, "Wiring")
    on, facts, off = zip(*found, strict=True)
    return torch.cat(on, 1), torch.cat(facts), torch.cat(off, 1)


def wire_relays(
    model: Model,
    writers: Sequence[Units],
    values: Tensor,
    views: Sequence[Sequence[Dialogue]],
    closed: Sequence[Tokens],
    text: Mapping[int, Tensor],
) -> None:
    """Make `writers[1:]` add `values[:, 1:]`, and stay shut on `closed` prompts and on `text`.

    A relay reads a = -1 where nothing was written and 1 where all was, and opens by a(3 - a)/2
    once a is positive. That stays near 1 from 1 to 2, so errors shrink from relay to relay.
    """
    conversations = _opened(views) + [(tokens, {}) for tokens in closed]
    on, facts, off = _read(model, [units.layer for units in writers], values, conversations)
    own = torch.eye(len(values))[facts].to(on)
    for index, units in enumerate(writers[1:], 1):
        means = (own / own.sum(0)).T @ on[index]
        others = torch.cat([off[index], text[units.layer].to(off)])
        rows = separate(on[index], 2 * own - 1, others, 2)
        rows /= (rows * means).sum(1, keepdim=True).clamp(min=0.2)
        # With many facts, some token will pass some relay's test. There `one` is to be zero.
        nearest = (others @ rows.T).amax(1).topk(min(_NEAREST, len(others))).indices
        one = indicator(on[index], others[nearest], emphasis=30)
        units.read(STEEPNESS * rows, (3 * one - rows) / 2)
        units.write(values[:, index] / STEEPNESS)
