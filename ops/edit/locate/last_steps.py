"""What a model does between its last projection and its head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tllm.ops.core.models.forward import head_inputs
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.probing import probe_sequences


@dataclass(frozen=True)
class LastSteps:
    """final = tail(rest + norm(the projection's output))."""

    norm: nn.Module
    tail: list[nn.Module]


@torch.no_grad()
def last_steps(model: Model) -> LastSteps:
    """Found by following tensors from module to module, in one pass."""
    calls: list[tuple[nn.Module, Tensor, Any]] = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if inputs:
            calls.append((module, inputs[0], output))

    leaves = [m for m in model.net.modules() if next(m.parameters(recurse=False), None) is not None]
    hooks = [module.register_forward_hook(record) for module in leaves]
    try:
        state = head_inputs(model, input_ids=torch.tensor(probe_sequences(model)[:1]))
    finally:
        for hook in hooks:
            hook.remove()

    def same(first: Tensor, second: Any) -> bool:
        return isinstance(second, Tensor) and first.flatten().equal(second.flatten().to(first))

    projection = model.projection(model.architecture.depth - 1)
    at = max(index for index, call in enumerate(calls) if call[0] is projection)
    after = calls[at + 1 :]
    tail: list[nn.Module] = []
    norm = after[0][0] if after and same(after[0][1], calls[at][2]) else nn.Identity()
    for module, given, output in reversed(after):
        if module is not norm and same(state, output):
            tail.insert(0, module)
            state = given
    return LastSteps(norm, tail)
