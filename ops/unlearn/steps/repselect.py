"""RepSelect: an adversary that recalls the forget set, and the damping of a gradient."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from tllm.ops.core.models.likelihood import run_examples
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import batch_at
from tllm.ops.unlearn.steps.whitening import Whitener, differentiable, grouped, log_odds

_RANK, _RATE, _ROWS = 8, 0.01, 8
_MOST_DIRECTIONS, _SHARE = 512, 4  # the authors damp 512, which is too many for a small matrix


class Adversary:
    """A throwaway LoRA, after one epoch of SGD towards the forget set."""

    def __init__(
        self, model: Model, names: Sequence[str], forget: Sequence[Example], seed: int
    ) -> None:
        self._layers = [model.net.get_submodule(name) for name in names]
        self._factors: list[Tensor] = []
        generator = torch.Generator().manual_seed(seed)
        for weight in (layer.get_parameter("weight") for layer in self._layers):
            outputs, inputs = weight.shape[:: -1 if model.architecture.transposed else 1]
            down = (2 * torch.rand(inputs, _RANK, generator=generator) - 1) / inputs**0.5
            self._factors += [down.to(weight), weight.new_zeros(_RANK, outputs)]
        for step in range(-(-len(forget) // _ROWS)):
            batch = [forget[row] for row in batch_at(step, len(forget), _ROWS, seed)]
            self._factors = [factor.requires_grad_() for factor in self._factors]
            with torch.enable_grad(), self.active():
                slopes = torch.autograd.grad(-run_examples(model, batch)[0].mean(), self._factors)
            pairs = zip(self._factors, slopes, strict=True)
            self._factors = [factor.detach() - _RATE * slope for factor, slope in pairs]

    @contextmanager
    def active(self) -> Iterator[None]:
        def add(at: int, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return output + inputs[0] @ self._factors[2 * at] @ self._factors[2 * at + 1]

        with ExitStack() as stack:
            for at, layer in enumerate(self._layers):
                stack.enter_context(layer.register_forward_hook(partial(add, at)))
            yield


def damped(left: Tensor, values: Tensor, right: Tensor, gradient: Tensor) -> Tensor:
    """Scale the components along each pair of singular vectors by s_min/sᵢ, on both sides."""
    lost = 1 - values.min() / values
    gradient = gradient - (gradient @ right * lost) @ right.T
    return gradient - left @ (lost[:, None] * (left.T @ gradient))


def repselect(
    model: Model, names: Sequence[str], forget: Sequence[Example], adversary: Adversary
) -> Mapping[str, Whitener]:
    """From the singular vectors of each matrix's gradient, summed over the forget set."""
    layers = [model.net.get_submodule(name) for name in names]
    with differentiable(layers) as weights, adversary.active():
        for batch in grouped(forget):
            run_examples(model, batch, score=log_odds)[0].sum().backward()
    found = {}
    for name, weight in zip(names, weights, strict=True):
        assert weight.grad is not None
        total, weight.grad = weight.grad.T if model.architecture.transposed else weight.grad, None
        left, values, right = torch.linalg.svd(total.float().cpu(), full_matrices=False)
        rank = int((values > 1e-4 * values[0]).sum())
        count = max(min(_MOST_DIRECTIONS, rank // _SHARE), 1)
        parts = (left[:, :count], values[:count].clamp(min=1e-30), right[:count].T)
        found[name] = partial(damped, *(part.to(weight, copy=True) for part in parts))
    return found
