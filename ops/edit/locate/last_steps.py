"""What a model does between its last projection and its head."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tllm.ops.core.models.forward import head_inputs
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.probing import probe_sequences


@dataclass(frozen=True)
class LastSteps:
    """The modules in final = tail(rest + norm(the projection's output)), as far as it has them."""

    norm: nn.Module
    tail: list[nn.Module]


@torch.no_grad()
def last_steps(model: Model, layer: int) -> LastSteps:
    """Found by following tensors from module to module, in one pass."""
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    tokens, projection = probe_sequences(model)[0], model.projection(layer)

    def record(module: nn.Module, inputs: tuple[Any, ...], named: Any, output: Any) -> None:
        plain = len(inputs) == 1 and not named and isinstance(output, Tensor)
        if module is projection:
            calls[:] = [(module, output, output)]
        elif plain and inputs[0].shape[:-1].numel() == len(tokens):
            calls.append((module, inputs[0], output))

    with ExitStack() as stack:
        for module in model.net.modules():
            if not isinstance(module, nn.Dropout) and next(module.children(), None) is None:
                stack.enter_context(module.register_forward_hook(record, with_kwargs=True))
        state = head_inputs(model, input_ids=torch.tensor([tokens]))

    def same(first: Tensor, second: Tensor) -> bool:
        return first.flatten().equal(second.flatten().to(first))

    (_, _, written), *after = calls
    norms = (m for m, given, _ in after if "Norm" in type(m).__name__ and same(given, written))
    norm, tail = next(norms, nn.Identity()), list[nn.Module]()
    for module, given, output in reversed(after):
        from_stream = given.shape[-1] == model.architecture.width
        if module is not norm and from_stream and same(state, output):
            tail.insert(0, module)
            state = given
    return LastSteps(norm, tail)
