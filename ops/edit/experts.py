"""A layer's routed experts as one wide output matrix, with each expert's columns side by side.

A token's key holds routing weight times activation for the experts that it goes to, and zeros for
the others. The layer's output is then that matrix times the key, as in a dense MLP.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tllm.ops.core.checkpoints.architectures import Architecture, Projection
from tllm.ops.core.checkpoints.structure import text_config
from tllm.ops.core.models.matmul import linear

_TAP = "tap"


@dataclass(frozen=True, kw_only=True)
class RoutedProjection(Projection):
    """`name` is that of the experts' `Tap`, and `inputs` counts every expert's units."""

    experts: int
    active: int  # for each token

    @property
    def module(self) -> str:
        return self.name.removesuffix(f".{_TAP}")


def with_experts(shape: Architecture, net: Any) -> Architecture:
    """The shape with routed experts in place of projections that hold facts badly.

    Those are a mixer's output, and a shared expert that is narrower than the residual stream.
    `net` may be a skeleton.
    """
    active = getattr(text_config(net), "num_experts_per_tok", None)

    def chosen(block: str, dense: Projection | None) -> Projection | None:
        wide = dense and (
            dense.kind == "mlp" or (dense.kind != "mixer" and dense.inputs >= shape.width)
        )
        modules = net.get_submodule(block).named_modules(prefix=block)
        found = [(name, module) for name, module in modules if _is_stacked(module, shape.width)]
        if wide or len(found) != 1:
            return dense
        count, _, units = down_matrices(found[0][1]).shape
        each = active if isinstance(active, int) else 2
        name = f"{found[0][0]}.{_TAP}"
        return RoutedProjection(name, "mlp", count * units, experts=count, active=min(each, count))

    return replace(shape, projections=tuple(map(chosen, shape.blocks, shape.projections)))


def _is_stacked(module: nn.Module, width: int) -> bool:
    """Whether it has transformers' common layout for experts, and they write in the stream."""
    known = hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", True)
    return known and down_matrices(module).shape[1] == width


def down_matrices(experts: Any) -> Tensor:
    """A writable view: [experts, d, units]."""
    stored: Tensor = experts.down_proj.data
    return stored.mT if experts.is_transposed else stored


class Tap(nn.Module):
    """Passes on the experts' output, so that `tracing` and `shifting` treat it as a projection's.

    What they take for its key is the routing: the experts' input, the choices and their weights.
    """

    def forward(self, routing: Tensor, output: Tensor) -> Tensor:
        return output


def add_tap(experts: nn.Module) -> torch.utils.hooks.RemovableHandle:
    def through(_: nn.Module, given: Any, named: Any, output: Tensor) -> Any:
        parts = [x.detach().to(output.device, torch.float32) for x in (*given, *named.values())]
        return tap(torch.cat(parts, -1), output)

    experts.add_module(_TAP, tap := Tap())
    return experts.register_forward_hook(through, with_kwargs=True)


def by_expert(experts: Any, routing: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert that some rows go to, those rows, and their keys [rows, units]."""
    count, width, _ = down_matrices(experts).shape
    inputs = routing[:, :width].to(experts.down_proj)
    choices, weights = routing[:, width:].to(inputs.device).chunk(2, 1)
    ranked, order = choices.flatten().sort(stable=True)
    sizes = torch.bincount(ranked.long().cpu(), minlength=count).tolist()
    rows, weights = (order // choices.shape[1]).split(sizes), weights.flatten()[order, None]
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    for expert, scales in enumerate(weights.split(sizes)[:count]):
        if sizes[expert]:
            matrix = getattr(experts, name)[expert]
            bias = getattr(experts, f"{name}_bias")[expert] if experts.has_bias else None
            read = linear(inputs[rows[expert]], matrix.T if experts.is_transposed else matrix, bias)
            yield expert, rows[expert], activate(read).float() * scales


def expected_output(experts: Any, routing: Tensor) -> Tensor:
    """What the experts give [rows, d], if `by_expert` is right about them."""
    matrices = down_matrices(experts)
    output = routing.new_zeros(len(routing), matrices.shape[1])
    for expert, rows, keys in by_expert(experts, routing):
        output.index_add_(0, rows, linear(keys, matrices[expert].float()))
    if experts.has_bias:
        choices, weights = routing[:, matrices.shape[1] :].chunk(2, 1)
        output += (experts.down_proj_bias[choices.long()] * weights[:, :, None]).sum(1)
    return output
