"""Our steering vector: the one that lowers a topic most for its cost to ordinary text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tllm.ops.core.models.forward import final_states, shifting, steered
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import batches, pack
from tllm.ops.core.text.examples import Example
from tllm.ops.steer.harm import Kinds

_NODES = 512  # the backward pass keeps every activation
_DAMPING = 1.0  # of the Fisher matrix's mean eigenvalue


@torch.enable_grad()
def slopes(
    model: Model, examples: Sequence[Example], layers: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Gradients of the mean log-likelihood of the scored tokens.

    They are for a shift of all positions, [layers, d], and of each scored one, [layers, n, d].
    """
    shape, whole, each = model.architecture, [], []
    for batch in batches([example.tokens for example in examples], _NODES):
        own = [examples[index] for index in batch]
        tree = pack([example.tokens[:-1] for example in own])
        nodes = [path[at - 1] for e, path in zip(own, tree.paths, strict=True) for at in e.scored]
        shared, local = (
            torch.zeros(len(layers), *size, shape.width, device=model.device, requires_grad=True)
            for size in ((), (len(tree.tokens),))
        )
        written = {n: x for n, x in zip(layers, local, strict=True) if shape.projections[n]}
        with steered(model, dict(zip(layers, shared, strict=True))), shifting(model, written):
            logs = model.logits(final_states(model, tree)[nodes]).log_softmax(1)
        total = logs[range(len(nodes)), [label for e in own for label in e.labels]].sum()
        found = torch.autograd.grad(total, (shared, local), materialize_grads=True)
        whole.append(found[0].cpu())
        each.append(found[1][:, nodes].cpu())
    by_token = torch.cat(each, 1)
    return torch.stack(whole).sum(0) / by_token.shape[1], by_token


class NaturalGradient:
    """A shift v costs about g·v + vᵀFv / 2 nats a token. It picks the best v with g·v = 0."""

    def __init__(self, model: Model, ordinary: Kinds, layers: Sequence[int]) -> None:
        self._model, self._layers = model, layers
        found = [slopes(model, examples, layers) for examples in ordinary.values()]
        self._ordinary = torch.stack([whole for whole, _ in found], 2)  # [layers, d, kinds]
        self._by_token = torch.cat([each for _, each in found], 1)

    def vectors(self, topical: Sequence[Example], others: Sequence[Example]) -> Tensor:
        """[layers, d], of length 1: each favours the `topical` words over the `others`."""
        wanted = torch.sub(*(slopes(self._model, x, self._layers)[0] for x in (topical, others)))
        return torch.stack(list(map(best_shift, wanted, self._ordinary, self._by_token)))


def best_shift(wanted: Tensor, spared: Tensor, by_token: Tensor) -> Tensor:
    """The v that has most of wanted·v for its vᵀFv, at right angles to each column of `spared`."""
    fisher = by_token.T @ by_token
    fisher /= fisher.diagonal().mean().clamp(min=1e-30)
    fisher.diagonal().add_(_DAMPING)
    solved = torch.linalg.solve(fisher, torch.cat([wanted[:, None], spared], 1))
    free, against = solved[:, 0], solved[:, 1:]
    vector = free - against @ torch.linalg.pinv(spared.T @ against) @ (spared.T @ free)
    return torch.nn.functional.normalize(vector, dim=0, eps=1e-30)
