"""Check on the loaded model what its structure only suggests, in a few short passes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tllm.ops.core.errors import InputError
from tllm.ops.core.models.forward import final_states, shifting, trace, tracing
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Pack, pack
from tllm.ops.core.models.probing import agree, holds, probe_sequences, stock_precision
from tllm.ops.edit.experts import RoutedProjection, add_tap, expected_output, with_experts

_TOLERANCE = 0.02  # bfloat16 rounds a few times on the way
_LOWEST_GAIN = 0.02
# What the gates feed a unit's activation, and its multiplier.
_DRIVES, _MULTIPLIERS = (12.0, -12.0, 40.0, 2000.0, -2000.0), (1.0, 0.5, -2.0)


def for_editing(model: Model) -> Model:
    """The model with an architecture that an edit may rely on."""
    model = _with_checked_experts(model)
    projections = model.architecture.projections
    layers = [layer for layer, found in enumerate(projections) if found]
    errors = [
        (slope - direction).norm() / direction.norm() for slope, direction in _slopes(model, layers)
    ]
    additive = model.architecture.additive and bool(max(errors) <= _TOLERANCE)
    if not holds(partial(_units_rectify, model, layers)):
        projections = tuple(found and replace(found, gated_inputs=()) for found in projections)
    shape = replace(model.architecture, projections=projections, additive=additive)
    return replace(model, architecture=shape)


def gains(model: Model, layers: Sequence[int]) -> Tensor:
    """How much of a small shift at each projection reaches its block's output, up to all."""
    if model.architecture.additive:
        return torch.ones(len(layers))
    found = [float(slope.norm() / direction.norm()) for slope, direction in _slopes(model, layers)]
    return torch.tensor(found).clamp(_LOWEST_GAIN, 1)


def _probe(model: Model) -> Pack:
    return pack(probe_sequences(model)[:1])


def noise(*size: int) -> Tensor:
    """The same on every device, and in every run."""
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


@torch.enable_grad()
def _slopes(model: Model, layers: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """Jᵀu and u, where J is the Jacobian of a block's output in its projection's, and u random."""
    tree = _probe(model)
    direction = noise(len(tree.tokens), model.architecture.width)
    shifts = {layer: torch.zeros_like(direction).requires_grad_() for layer in layers}
    with shifting(model, shifts), tracing(model, layers, stop=True) as found:
        final_states(model, tree)
    sums = {n: (state * direction.to(state)).sum() for n, state in found.states.items()}
    if not all(n in sums and sums[n].requires_grad for n in layers):
        raise InputError(
            f"This {model.architecture.model_type} model gives no gradient through some of its "
            "blocks, so an edit cannot search there. Teach it with `tllm align sft`."
        )
    slopes = (torch.autograd.grad(sums[n], shifts[n], retain_graph=True)[0] for n in layers)
    return [(slope, direction) for slope in slopes]


def _with_checked_experts(model: Model) -> Model:
    """Routed experts are edited only if their output is their matrices times their keys."""
    tried = replace(model, architecture=with_experts(model.architecture, model.net))
    routed = {
        layer: model.net.get_submodule(found.module)
        for layer, found in enumerate(tried.architecture.projections)
        if isinstance(found, RoutedProjection)
    }
    hooks = list(map(add_tap, routed.values()))

    def as_expected() -> bool:
        found = trace(tried, _probe(model), list(routed))
        expected = [expected_output(experts, found.keys[n]) for n, experts in routed.items()]
        return agree(expected, [found.values[n] for n in routed], stock_precision(model))

    if routed and holds(as_expected):
        return tried
    for hook in hooks:
        hook.remove()
    return model


def _units_rectify(model: Model, layers: Sequence[int]) -> bool:
    """Whether a gated MLP's units are relu(gate) times multiplier, for inputs as large as ours.

    Some MLPs clamp or scale these, normalise their product, or interleave their rows.
    """
    shape = model.architecture
    gated = [layer for layer in layers if shape.mlp_inputs(layer)]
    wanted = {}

    def give(values: Tensor, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return values.to(output).expand_as(output)

    with ExitStack() as stack:
        for layer in gated:
            units, names = torch.arange(shape.projection(layer).inputs), shape.mlp_inputs(layer)
            drives, multipliers = (torch.tensor(x)[units % len(x)] for x in (_DRIVES, _MULTIPLIERS))
            wanted[layer] = drives.relu() * multipliers
            given = [*torch.cat([drives, multipliers]).chunk(len(names)), torch.zeros(())]
            for name, values in zip([*names, shape.mlp_output(layer)], given, strict=True):
                hook = model.net.get_submodule(name).register_forward_hook(partial(give, values))
                stack.enter_context(hook)
        keys = trace(model, _probe(model), gated).keys if gated else {}
    return all(
        torch.allclose(keys[layer][-1].float().cpu(), wanted[layer], _TOLERANCE, _TOLERANCE)
        for layer in gated
    )
