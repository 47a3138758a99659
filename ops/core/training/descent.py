"""The training loop for tensors that are not a language model's own: adapters, routers, heads."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from tllm.ops.core.training.steps import LogRow

Losses = Callable[[int], Iterable[Tensor]]  # a step's parts, which are summed


class Descent:
    """A `Stepper` for one process. Each part's graph is freed before the next part is made."""

    sharded = False

    def __init__(self, parameters: Iterable[Tensor], losses: Losses) -> None:
        self._parameters, self._losses = list(parameters), losses
        for parameter in self._parameters:  # fused Adam takes this layout for granted
            parameter.data = parameter.data.contiguous()
        self.weights = [parameter.requires_grad_().detach() for parameter in self._parameters]
        self.kept: dict[str, Tensor] = {}

    @property
    def trainable(self) -> "Descent":
        return self

    def norm(self, vector: list[Tensor]) -> float:
        return float(torch.nn.utils.get_total_norm(vector))

    def gradient(self, step: int) -> tuple[list[Tensor], LogRow]:
        total = 0.0
        with torch.enable_grad():
            for part in self._losses(step):
                part.backward(inputs=self._parameters)
                total += part.item()
        found = []
        for parameter in self._parameters:
            gradient, parameter.grad = parameter.grad, None
            found.append(torch.zeros_like(parameter) if gradient is None else gradient)
        return found, {"loss": total}

    def review(self, log: Sequence[LogRow]) -> LogRow:
        return {}

    def exhausted(self) -> bool:
        return False

    def workload(self) -> LogRow:
        return {}
