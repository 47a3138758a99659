"""Preconditioners that take out of a gradient what the forget set shares with other text.

An update along shared directions is a switch that hides all the rows at once, and a little
training on any of them turns it off again. What is left is particular to each row.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import to_float64
from tllm.ops.core.models.forward import final_states, recording
from tllm.ops.core.models.likelihood import run_examples
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, batches, pack
from tllm.ops.core.progress import progress
from tllm.ops.core.text.examples import Example

Whitener = Callable[[Tensor], Tensor]  # of one matrix's gradient, as [outputs, inputs]
_DAMPING = 0.05  # of a factor's typical diagonal entry


def log_odds(scores: Tensor, labels: Tensor) -> Tensor:
    """log p/(1 - p) of each label, from logits. Unlike log p, it has a slope where p is near 1."""
    rest = scores.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return scores.gather(1, labels[:, None])[:, 0] - rest


@contextmanager
def differentiable(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """Their weights, which have gradients for the length of the block."""
    weights = [layer.get_parameter("weight") for layer in layers]
    try:
        with torch.enable_grad():
            yield [weight.requires_grad_() for weight in weights]
    finally:
        for weight in weights:
            weight.requires_grad_(False)


def grouped(examples: Sequence[Example]) -> list[list[Example]]:
    groups = batches([example.tokens for example in examples], PACK_NODES)
    return [[examples[at] for at in group] for group in groups]


def _add_outer(sums: dict[int, Tensor], at: int, rows: Tensor) -> None:
    with torch.autocast(rows.device.type, enabled=False):
        rows = rows.detach().flatten(0, -2).float()
        sums[at] = sums[at].addmm_(rows.T, rows) if at in sums else rows.T @ rows


def _output_sums(
    model: Model, layers: Sequence[nn.Module], batch: Sequence[Example], sums: dict[int, Tensor]
) -> None:
    outputs: list[tuple[int, Tensor]] = []
    with ExitStack() as stack:
        stack.enter_context(differentiable(layers[:1]))
        for at, layer in enumerate(layers):
            note = partial(lambda at, _, __, output: outputs.append((at, output)), at)
            stack.enter_context(layer.register_forward_hook(note))
        total = run_examples(model, batch, score=log_odds)[0].sum()
    slopes = torch.autograd.grad(total, [output for _, output in outputs])
    for (at, _), slope in zip(outputs, slopes, strict=True):
        _add_outer(sums, at, slope)


@torch.no_grad()
def factors(
    model: Model, names: Sequence[str], sloped: Sequence[Example], others: Sequence[Example]
) -> list[tuple[Tensor, Tensor]]:
    """Each layer's Σggᵀ and Σxxᵀ over tokens: x is its input, g the log-odds' slope at its output.

    The slopes take a backward pass, which only `sloped` gets.
    """
    layers = [model.net.get_submodule(name) for name in names]
    inputs, outputs = dict[int, Tensor](), dict[int, Tensor]()
    work = [(batch, rows is sloped) for rows in (sloped, others) for batch in grouped(rows)]
    with progress("Measuring what the sets share", len(work)) as advance:
        for batch, is_sloped in work:
            tree = pack([example.tokens[:-1] for example in batch])
            with recording(layers, stop=not is_sloped) as found:
                if is_sloped:
                    _output_sums(model, layers, batch, outputs)
                else:
                    final_states(model, tree)
            # A shared beginning stands once in the pack, and counts for each row that has it.
            counts = torch.tensor([node for path in tree.paths for node in path]).bincount()
            for at, rows in found.items():
                _add_outer(inputs, at, rows * counts.to(rows).sqrt()[:, None])
            advance(1)
    return [(outputs[at], inputs[at]) for at in range(len(layers))]


def damped_inverse(factor: Tensor) -> Tensor:
    # The first token's activations are huge, so the mean is no guide. The second term keeps
    # the matrix definite through rounding.
    diagonal = factor.diagonal()
    diagonal += _DAMPING * diagonal.median() + 1e-5 * diagonal.max() + 1e-30
    return torch.cholesky_inverse(torch.linalg.cholesky(to_float64(factor))).to(factor)


def kfac(
    model: Model, names: Sequence[str], sloped: Sequence[Example], others: Sequence[Example]
) -> Mapping[str, Whitener]:
    """∇ → G⁻¹ ∇ A⁻¹: the natural gradient, with the Fisher matrix of each layer as A ⊗ G."""
    found, whiteners = factors(model, names, sloped, others), {}
    for name in reversed(names):
        outputs, inputs = found.pop()
        sides = damped_inverse(outputs), damped_inverse(inputs)
        whiteners[name] = partial(_between, *sides)
    return whiteners


def _between(left: Tensor, right: Tensor, gradient: Tensor) -> Tensor:
    return left @ gradient @ right
