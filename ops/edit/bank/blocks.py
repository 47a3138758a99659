"""The added blocks of one role, as a row of gates. A gate is the difference of two steep units."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tllm.ops.core.errors import InputError
from tllm.ops.core.models.forward import trace
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import pack
from tllm.ops.core.models.probing import probe_sequences
from tllm.ops.core.models.tree_attention import swapped
from tllm.ops.edit.gates.router import STEEPNESS
from tllm.ops.edit.weights import Weights

# A pair of these differs by STEEPNESS, and the next by nothing. The last is far below zero.
_DRIVES = (24.0, 24.0 - STEEPNESS, -20.0, -2000.0)


def _paired(values: Tensor) -> Tensor:
    """What an open gate should add [gates, d] -> its two units' outputs [2 gates, d]."""
    return torch.stack([values, -values], 1).flatten(0, 1) / STEEPNESS


def _input_matrices(model: Model, layer: int) -> list[str]:
    """Module names. Stacked, their rows are the activation's, and then any multiplier's."""
    shape, found = model.architecture, model.architecture.projection(layer)
    if found.gated_inputs:
        return list(found.gated_inputs)
    parent = found.name.rpartition(".")[0]
    return [
        f"{parent}.{name}"
        for name, module in model.net.get_submodule(parent).named_children()
        if isinstance(module, nn.Linear | Conv1D)
        and f"{parent}.{name}" != found.name
        and module.weight.numel() == found.inputs * shape.width
    ]


class GateBlocks:
    """Gates are known by their first unit, counted through the blocks."""

    def __init__(self, model: Model, weights: Weights, layers: Sequence[int]) -> None:
        self._model, self._weights, self.layers = model, weights, list(layers)
        self._sizes = [model.architecture.projection(layer).inputs // 2 * 2 for layer in layers]
        self._inputs = {layer: _input_matrices(model, layer) for layer in layers}
        self._gated = bool(model.architecture.mlp_inputs(layers[0]))
        if not (self._gated or len(self._inputs[layers[0]]) == 1) or not self._rectifies():
            raise InputError(
                f"The MLP units of this {model.architecture.model_type} model cannot act as gates, "
                "since they are not rectifiers such as ReLU, GELU or SwiGLU. Leave out --grow."
            )

    @property
    def reader(self) -> nn.Module:
        """The first module to read the states that gates test."""
        module: nn.Module = self._model.net.get_submodule(self._inputs[self.layers[0]][0])
        return module

    @property
    def has_bias(self) -> bool:
        names = self._inputs[self.layers[0]]
        return all(self._model.net.get_submodule(name).bias is not None for name in names)

    def _rectifies(self) -> bool:
        if self._gated:  # `for_editing` has tried these
            return True
        drives, layer = torch.tensor(_DRIVES), self.layers[0]

        def drive(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return drives[torch.arange(output.shape[-1]) % len(drives)].to(output).expand_as(output)

        with self.reader.register_forward_hook(drive):
            keys = trace(self._model, pack(probe_sequences(self._model)[:1]), [layer]).keys[layer]
        return torch.allclose(keys[-1, : len(drives)].float().cpu(), drives.relu(), 0.01, 1e-4)

    def free(self, taken: Collection[int]) -> list[int]:
        if stray := [at for at in taken if at % 2 or at >= sum(self._sizes)]:
            raise InputError(
                f"A stored fact's 'units' has {stray[0]}, which is no gate of this model. "
                "Restore the checkpoint's files."
            )
        return [at for at in range(0, sum(self._sizes), 2) if at not in taken]

    def _by_layer(self, gates: Sequence[int]) -> Iterator[tuple[int, list[int], list[int]]]:
        """A layer, the places in `gates` of those that it has, and their units in it."""
        for layer, size, end in zip(self.layers, self._sizes, accumulate(self._sizes), strict=True):
            if own := [i for i, at in enumerate(gates) if end - size <= at < end]:
                yield layer, own, [gates[i] - end + size + half for i in own for half in (0, 1)]

    def keep_only(self, taken: Collection[int]) -> None:
        """Zero every other gate, so that nothing of it is left."""
        for layer, _, units in self._by_layer(self.free(taken)):
            if self._model.matrix(layer)[:, units].any():
                nothing = torch.zeros(len(units), self._model.architecture.width + 1)
                self._write_inputs(layer, units, nothing, nothing)
                self._write_outputs(layer, units, nothing[:, :-1])

    def read(self, gates: Sequence[int], scores: Tensor, one: Tensor) -> None:
        """A gate opens as its score goes from -½ to ½. Rows [d + 1] end with a bias.

        `one` is a row that reads one from every state.
        """
        for layer, own, units in self._by_layer(gates):
            pairs = torch.stack([scores[own] + one / 2, scores[own] - one / 2], 1).flatten(0, 1)
            self._write_inputs(layer, units, STEEPNESS * pairs, one.expand_as(pairs))

    def write(self, gates: Sequence[int], values: Tensor) -> None:
        """What each gate adds to the state when it is open: [gates, d]."""
        for layer, own, units in self._by_layer(gates):
            self._write_outputs(layer, units, _paired(values[own]))

    def _write_inputs(self, layer: int, units: list[int], *rows: Tensor) -> None:
        parts, size = iter(rows), self._model.architecture.projection(layer).inputs
        for module in self._inputs[layer]:
            matrix = self._weights.get(f"{module}.weight")
            bias = self._weights.get(f"{module}.bias") if self.has_bias else matrix[:, 0].clone()
            for start in range(0, len(matrix), size):
                places, part = [start + unit for unit in units], next(parts).cpu()
                matrix[places], bias[places] = part[:, :-1], part[:, -1]
            self._weights.set(f"{module}.weight", matrix)
            if self.has_bias:
                self._weights.set(f"{module}.bias", bias)

    def _write_outputs(self, layer: int, units: list[int], columns: Tensor) -> None:
        name = self._weights.output(layer)
        matrix = self._weights.get(name)
        matrix[:, units] = columns.T.cpu()
        self._weights.set(name, matrix)


@contextmanager
def bypassing(model: Model, layers: Sequence[int]) -> Iterator[None]:
    """Save the cost of added blocks in which no gate matters, if the model allows it."""
    with ExitStack() as stack:
        for layer in layers if model.traits.replays else ():
            stack.enter_context(swapped(model.block(layer), "forward", _unchanged))
        yield


def _unchanged(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states
