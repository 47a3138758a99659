"""Read an earlier edit's gates back from added blocks, so that only what differs is fitted."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import trace
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, batches, pack
from tllm.ops.edit.gates.layout import GateLayout, capacity_of_added
from tllm.ops.edit.gates.router import STEEPNESS
from tllm.ops.edit.gates.units import Units
from tllm.ops.edit.placement import pack_nodes
from tllm.ops.edit.weights import Weights

_OPEN, _SHUT = 0.8, 0.05


@dataclass(frozen=True)
class Recalled:
    """What need not be fitted again."""

    values: Mapping[int, Tensor] = field(default_factory=dict)  # [writers, d], by fact
    wiring: dict[str, Tensor] | None = None  # as `routing.fit_router` gives it


def _openings(model: Model, layer: int, conversations: Sequence[Tokens]) -> Tensor:
    """How far each conversation opens each gate: [conversations, gates]."""
    room = capacity_of_added(model.architecture.projection(layer).inputs)

    def read(batch: Sequence[int]) -> dict[int, Tensor]:
        tree = pack([conversations[i] for i in batch])
        keys = trace(model, tree, [layer]).keys[layer][[path[-1] for path in tree.paths]]
        # A pair's minus sign is in the second unit's multiplier, or else in its output.
        pairs = keys[:, : 2 * room].float().cpu().abs().unflatten(1, (room, 2))
        return dict(zip(batch, (pairs[..., 0] - pairs[..., 1]) / STEEPNESS, strict=True))

    parts = run_batches(read, batches(conversations, pack_nodes(model)), "Earlier gates")
    found = {index: row for part in parts for index, row in part.items()}
    return torch.stack([found[index] for index in range(len(conversations))])


def recall(
    model: Model,
    weights: Weights,
    layout: GateLayout,
    anchors: Sequence[Tokens],
    known: Sequence[bool],
    unchanged: Collection[int],
) -> Recalled:
    """`anchors` are the facts' questions, and then prompts that must open nothing.

    `known` tells for each fact whether the model was taught its question, and the facts
    `unchanged` still get their replies. A fact's gate is the one that its question opens.
    """
    count, openings = len(known), _openings(model, layout.gates, anchors)
    widest, slots = (found.tolist() for found in openings[:count].max(1))
    found = [i for i in range(count) if known[i] and widest[i] > _OPEN]

    def units(layer: int, indices: Sequence[int]) -> Units:
        return Units(model, weights, layer, indices)

    written = [units(layout.gates, [2 * slot for slot in slots]).outputs()]
    written += [units(layer, slots).outputs() for layer in layout.relays]
    vectors = STEEPNESS * torch.stack(written, 1)
    values = {i: vectors[i] for i in found if i in unchanged}
    # The router will do if it still decides every anchor rightly, once other gates are gone.
    strays = openings[:, slots].masked_fill(torch.eye(len(anchors), count, dtype=torch.bool), 0)
    if len(found) < count or strays.max() > _SHUT:
        return Recalled(values)
    hidden = units(layout.hidden, range(layout.hidden_units))
    gates = units(layout.gates, [2 * slot + half for slot in slots for half in (0, 1)])
    (hidden_rows, hidden_ones), (gate_rows, gate_ones) = hidden.inputs(), gates.inputs()
    wiring = {
        "hidden": hidden_rows,
        "outputs": hidden.outputs(),
        "gates": gate_rows,
        "hidden_one": hidden_ones[0],
        "gate_one": gate_ones[0],
    }
    return Recalled(values, wiring)
