"""Apply a profile's directions to a running model, with PCMS's gate where they have one."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tllm.ops.core.models.forward import trace
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, Tokens, batches, pack
from tllm.ops.steer.profiles import Gate, SteeringVector

_REACH = 1.0  # the gate's gamma


def _states(
    model: Model, sequences: Sequence[Tokens], layers: Sequence[int]
) -> Iterator[tuple[int, Tensor]]:
    """Each sequence's index and its blocks' outputs [tokens, layers, d], in any order."""
    for batch in batches(sequences, PACK_NODES):
        tree = pack([sequences[index] for index in batch])
        traced = trace(model, tree, sorted(set(layers)), projections=False).states
        states = torch.stack([traced[layer].float().cpu() for layer in layers], 1)
        yield from ((index, states[path]) for index, path in zip(batch, tree.paths, strict=True))


def mean_states(
    model: Model,
    sequences: Sequence[Tokens],
    places: Sequence[Sequence[int]],
    layers: Sequence[int],
) -> Tensor:
    """[sequences, layers, d]: the blocks' outputs, averaged over each sequence's `places`."""
    found = torch.zeros(len(sequences), len(layers), model.architecture.width)
    for index, states in _states(model, sequences, layers):
        found[index] = states[list(places[index])].mean(0)
    return found


def gate_distances(
    model: Model, prompts: Sequence[Tokens], gates: Sequence[Gate], centres: Tensor
) -> Tensor:
    """[prompts, gates]: 1 - cos(state, centre), on the unsteered model."""
    found = torch.zeros(len(prompts), len(gates))
    last = torch.tensor([gate.reads == "last" for gate in gates])
    for index, states in _states(model, prompts, [gate.layer for gate in gates]):
        distances = 1 - torch.cosine_similarity(states, centres, dim=-1)
        found[index] = torch.where(last, distances[-1], distances.amin(0))
    return found


def gate_weights(distance: Tensor, thresholds: Tensor) -> Tensor:
    """[prompts, topics]. A row sums to 1, or is zero where every gate is shut."""
    scores = (_REACH - distance).clamp(min=0) * (distance <= thresholds)
    return scores / scores.sum(-1, keepdim=True).clamp(min=1e-30)


class Steering:
    """Gives each prompt its shifts. Gated topics share one strength; the others always apply."""

    def __init__(self, model: Model, directions: Sequence[SteeringVector]) -> None:
        self._model, self._directions = model, directions
        self._weights: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, prompts: Sequence[Tokens]) -> dict[int, Tensor]:
        """[prompts, d] for each layer."""
        weights = self._weigh(prompts)
        shifts: dict[int, Tensor] = {}
        self._weights.update(zip(map(tuple, prompts), weights, strict=True))
        for direction, column in zip(self._directions, weights.T, strict=True):
            layer, shift = direction.topic.layer, column[:, None] * torch.tensor(direction.shift)
            shifts[layer] = shifts[layer] + shift if layer in shifts else shift
        return {layer: shift.to(self._model.device) for layer, shift in shifts.items()}

    def applied(self, prompt: Tokens) -> list[str]:
        """The topics that were steered for a prompt."""
        pairs = zip(self._directions, self._weights[tuple(prompt)], strict=True)
        return [direction.topic.name for direction, weight in pairs if weight and direction.scale]

    def _weigh(self, prompts: Sequence[Tokens]) -> Tensor:
        weights = torch.ones(len(prompts), len(self._directions))
        gated = [
            (column, direction.topic.gate, torch.tensor(direction.centre))
            for column, direction in enumerate(self._directions)
            if direction.topic.gate and direction.centre is not None
        ]
        if gated:
            columns, gates, centres = zip(*gated, strict=True)
            distances = gate_distances(self._model, prompts, gates, torch.stack(centres))
            thresholds = torch.tensor([gate.threshold for gate in gates])
            weights[:, columns] = gate_weights(distances, thresholds)
        return weights
