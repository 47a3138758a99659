"""Each example's own gradient, from one pass over many."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tllm.ops.core.errors import InputError
from tllm.ops.core.models.forward import final_states, runs_packed
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Pack, pack
from tllm.ops.core.text.examples import Example


def refuse_mixing(model: Model) -> None:
    if not model.traits.batches:
        raise InputError(
            f"A layer of this {model.architecture.model_type} model mixes the records of a batch, "
            "so clipping would not bound a record's effect. Use another model."
        )


def share_a_pass(model: Model, examples: Sequence[Example]) -> bool:
    """Whether `linear_gradients` takes them. A router could let records compete for an expert."""
    plain = model.traits.replays and not model.architecture.has_experts
    return plain and runs_packed(model, _apart(examples))


def _summed_loss(model: Model, examples: Sequence[Example], tree: Pack) -> Tensor:
    paths = zip(examples, tree.paths, strict=True)
    nodes = [path[at - 1] for example, path in paths for at in example.scored]
    logits = model.logits(final_states(model, tree)[nodes])
    labels = torch.tensor([label for example in examples for label in example.labels])
    return nn.functional.cross_entropy(logits, labels.to(logits.device), reduction="sum")


def _apart(examples: Sequence[Example]) -> Pack:
    """A shared beginning would mix its examples' gradients, so nothing is shared."""
    return pack([e.tokens[:-1] for e in examples], [(0, index) for index in range(len(examples))])


@torch.enable_grad()
def own_gradient(model: Model, example: Example, parameters: Sequence[Tensor]) -> Tensor:
    """[1, size]: the gradient of the example's summed loss, for parameters of any kind."""
    loss = _summed_loss(model, [example], _apart([example]))
    parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([part.flatten().to(model.device) for part in parts])[None]


@torch.enable_grad()
def linear_gradients(
    model: Model, examples: Sequence[Example], layers: Sequence[nn.Module]
) -> Tensor:
    """[examples, size]: the gradient of each one's summed loss, for bias-free linear layers.

    A layer's gradient is Σ (output gradient) ⊗ (input) over tokens, so it can be summed by owner.
    """
    inputs: dict[int, Tensor] = {}
    outputs: dict[int, Tensor] = {}

    def recorder(index: int) -> Callable[..., None]:
        def record(_: nn.Module, given: tuple[Tensor], output: Tensor) -> None:
            inputs[index], outputs[index] = given[0].detach(), output

        return record

    tree = _apart(examples)
    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            stack.enter_context(layer.register_forward_hook(recorder(index)))
        loss = _summed_loss(model, examples, tree)
    lengths = [len(path) for path in tree.paths]
    sizes = [layer.get_parameter("weight").numel() for layer in layers]
    found = torch.zeros(len(examples), sum(sizes), device=model.device)

    def by_owner(rows: Tensor) -> Tensor:
        return pad_sequence(list(rows.flatten(0, -2).float().split(lengths)), batch_first=True)

    def collector(index: int, place: Tensor) -> Callable[[Tensor], None]:
        def collect(gradient: Tensor) -> None:
            place.copy_((by_owner(gradient).mT @ by_owner(inputs.pop(index))).flatten(1))

        return collect

    for index, place in enumerate(found.split(sizes, 1)):
        outputs[index].register_hook(collector(index, place))
    outputs.clear()
    # Asking for the weights' summed gradients is what makes autograd visit every layer.
    torch.autograd.grad(loss, [layer.get_parameter("weight") for layer in layers])
    return found
