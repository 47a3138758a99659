"""Relays: a unit for each fact in some later layers, which fires where its gate opened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import torch
from torch import Tensor

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import mlp_inputs, shifting
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, pack
from tllm.ops.edit.gates.replies import Dialogue
from tllm.ops.edit.gates.router import STEEPNESS
from tllm.ops.edit.gates.separating import indicator, separate
from tllm.ops.edit.gates.units import Units
from tllm.ops.edit.placement import pack_nodes, room_for
from tllm.ops.edit.quantized.mixtures import Mixture, mixed_batches
from tllm.ops.edit.quantized.snapping import moment_of, snapped

_OTHER_TOKENS, _NEAREST = 12_000, 1500
_RIDGE = 3.0  # a reply's vectors stand out, and a longer row would fire on unusual text
_FACT_WEIGHT = 1 / 24  # of each fact's states, against all other tokens


@dataclass(frozen=True)
class _Opened:
    """A conversation, and the mixture that it is read in."""

    tokens: Tokens
    gates: dict[int, int]  # whose is open at which position
    mixture: Mixture


def _opened(view: Sequence[Dialogue], mixture: Mixture) -> list[_Opened]:
    """Replies are kept only where a later turn follows, which saves reading them each time."""
    return [
        _Opened(
            d.tokens if d.calm else d.tokens[: d.at + 1],
            {d.at: fact} | dict([d.earlier] if d.earlier else []),
            mixture,
        )
        for fact, d in enumerate(view)
    ]


def _stored(
    model: Model, writers: Sequence[Units], gains: Sequence[Tensor], mixture: Mixture
) -> Tensor:
    """What an open gate and its relays add, once rounded: [facts, layers, d]."""
    columns = [mixture.matrix(units.layer)[:, units.indices].T.float().cpu() for units in writers]
    return (STEEPNESS * torch.stack(columns, 1) * torch.stack(list(gains), 1)).to(model.device)


def _read(
    model: Model,
    layers: Sequence[int],
    stored: Mapping[Mixture, Tensor],
    conversations: Sequence[_Opened],
) -> tuple[Tensor, ...]:
    """Inputs [layers, rows, d] at open gates, their facts, and inputs elsewhere."""
    sequences = [c.tokens for c in conversations]
    groups = mixed_batches(sequences, [c.mixture for c in conversations], pack_nodes(model))
    rows = sum(len(c.gates) for c in conversations) + 2 * _OTHER_TOKENS
    place = room_for(model.device, 2 * rows * len(layers) * model.architecture.width)

    def read(batch: Sequence[int]) -> tuple[Tensor, ...]:
        gates, mixture = [conversations[i].gates for i in batch], conversations[batch[0]].mixture
        values = stored[mixture]
        tree = pack(
            [sequences[i] for i in batch], [min(g.items(), default=(-1, -1)) for g in gates]
        )
        facts = {
            p[at]: fact for p, g in zip(tree.paths, gates, strict=True) for at, fact in g.items()
        }
        shifts = values.new_zeros(len(tree.tokens), *values.shape[1:])
        shifts[list(facts)] = values[list(facts.values())]
        with mixture.applied(), shifting(model, dict(zip(layers, shifts.unbind(1), strict=True))):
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
    gains: Sequence[Tensor],
    views: Sequence[Sequence[Dialogue]],
    closed: Sequence[Tokens],
    mixtures: Sequence[Mixture],
    text: Mapping[int, Tensor],
) -> None:
    """Make `writers[1:]` fire after their gates, and stay shut on `closed` prompts and on `text`.

    Each writer has a unit for each fact, whose output is in place, divided by its `gains`.
    A relay reads a = -1 or less where nothing was written and 1 where all was, and opens by
    a(2 - a) once a is positive. That is flat at 1, so errors shrink from relay to relay.
    """
    values = {mixture: _stored(model, writers, gains, mixture) for mixture in mixtures}
    plain = [replace(d, tokens=d.tokens[: d.at + 1], calm=0) for d in views[0]]
    parts = [*zip(views, cycle(mixtures)), *((plain, mixture) for mixture in mixtures[1:])]
    conversations = [c for view, mixture in parts for c in _opened(view, mixture)]
    conversations += [_Opened(tokens, {}, m) for tokens, m in zip(closed, cycle(mixtures))]
    on, facts, off = _read(model, [units.layer for units in writers], values, conversations)
    own = torch.eye(len(views[0]))[facts].to(on)
    emphasis = _FACT_WEIGHT * max(len(views[0]), 12)
    for index, units in enumerate(writers[1:], 1):
        means = (own / own.sum(0)).T @ on[index]
        others = torch.cat([off[index], text[units.layer].to(off)])
        rows = separate(on[index], 2 * own - 1, others, emphasis, _RIDGE)
        rows /= (rows * means).sum(1, keepdim=True).clamp(min=0.2)
        # With many facts, some token will pass some relay's test. There `one` is to be zero.
        nearest = (others @ rows.T).amax(1).topk(min(_NEAREST, len(others))).indices
        one = indicator(on[index], others[nearest], emphasis=30)
        both = torch.cat([STEEPNESS * rows, gains[index].to(rows) * (2 * one - rows)])
        units.read(*snapped(both, moment_of(on[index], others, 1.0)).chunk(2))
