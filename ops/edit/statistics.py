"""What ordinary text looks like at each edited matrix, on its way in and on its way out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tllm.ops.core import ranks
from tllm.ops.core.models.devices import Backoff, run_batches
from tllm.ops.core.models.forward import final_states, mlp_inputs, shifting, trace
from tllm.ops.core.models.matmul import add_gram
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, Tokens, batches, pack
from tllm.ops.core.progress import progress
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.cache import Store

_FISHER_NODES = 256  # the backward pass keeps every activation, so these packs are smaller
_INPUT_TOKENS = 12_000
_RUN = 24  # tokens
_RIDGE = 0.02  # of the typical variance; keeps C invertible and covers tokens never sampled
_DAMPING = 0.2  # of the Fisher matrix's median eigenvalue

ByLayer = dict[int, Tensor]


@dataclass(frozen=True)
class Statistics:
    """A change Δ to a layer costs about ½ tr(Δᵀ G Δ C) nats a token (the K-FAC estimate)."""

    covariance: ByLayer  # C, [m, m]: the mean of kkᵀ
    whitener: ByLayer  # G^(-1/2), [d, d], where G is the Fisher matrix of the layer's output

    def factor(self, layer: int) -> Tensor:
        """Lower triangular L with LLᵀ = C."""
        factor: Tensor = torch.linalg.cholesky(self.covariance[layer].double()).float()
        return factor


def covariances(
    model: Model, sequences: Sequence[Tokens], layers: Sequence[int], task: str = "Statistics"
) -> ByLayer:
    """The mean of kkᵀ over every token, with no mean subtracted. Ranks share the work."""
    size = model.architecture.mlp_width
    sums = {layer: torch.zeros(size, size) for layer in layers}

    def keys_of(batch: Sequence[int]) -> ByLayer:
        tree = pack([sequences[i] for i in batch])
        # A node that several sequences share counts once for each.
        uses = torch.bincount(torch.tensor([node for path in tree.paths for node in path]))
        keys = trace(model, tree, layers).keys
        return {layer: k.float() * uses.to(k.device).sqrt()[:, None] for layer, k in keys.items()}

    backoff, mine = Backoff(), ranks.my_share(list(batches(sequences, PACK_NODES)))
    with progress(task, len(mine)) as advance:
        for batch in mine:
            for found in backoff(keys_of, batch):
                for layer, keys in found.items():
                    add_gram(sums[layer], keys)
            advance(1)
    tokens = sum(map(len, sequences))
    return {layer: ranks.total(total).div_(tokens) for layer, total in sums.items()}


def inputs(model: Model, sequences: Sequence[Tokens], layers: Sequence[int]) -> ByLayer:
    """The MLPs' inputs [tokens, d] on a part of the text."""
    chosen = sequences[:: 1 + sum(map(len, sequences)) // _INPUT_TOKENS]

    def inputs_of(batch: Sequence[int]) -> ByLayer:
        return mlp_inputs(model, pack([chosen[i] for i in batch]), layers)

    found = run_batches(inputs_of, batches(chosen, PACK_NODES), "Ordinary states")
    return {layer: torch.cat([part[layer] for part in found]) for layer in layers}


def fisher_matrices(model: Model, sequences: Sequence[Tokens], layers: Sequence[int]) -> ByLayer:
    """The mean of ggᵀ, where g is the gradient of next-token loss at the layer's output.

    An edit disturbs nearby tokens alike, and such errors add up. So a third of the mean comes
    from sums of g over runs of tokens. Position 0, which edits hardly touch, is left out.
    """
    width = model.architecture.width
    sums = {layer: torch.zeros(width, width) for layer in layers}
    mine = ranks.my_share(list(batches(sequences, _FISHER_NODES)))
    with progress("Sensitivity", len(mine)) as advance:
        for batch in mine:
            tree = pack([sequences[i] for i in batch], [(0, i) for i in batch])
            shifts = {
                layer: torch.zeros(len(tree.tokens), width).requires_grad_() for layer in layers
            }
            with shifting(model, shifts):
                final = final_states(model, tree)
            logits = model.logits(final[[node for path in tree.paths for node in path[:-1]]])
            labels = tree.tokens[[node for path in tree.paths for node in path[1:]]]
            loss = nn.functional.cross_entropy(logits, labels.to(logits.device), reduction="sum")
            gradients = torch.autograd.grad(loss, list(shifts.values()))
            for layer, gradient in zip(layers, gradients, strict=True):
                rows = gradient[tree.positions > 0]
                runs = torch.stack([run.sum(0) for run in rows.split(_RUN)])
                add_gram(sums[layer], torch.cat([rows * (2 / 3) ** 0.5, runs * (1 / 3) ** 0.5]))
            advance(1)
    tokens = sum(map(len, sequences))
    return {layer: ranks.total(total).div_(tokens) for layer, total in sums.items()}


def whiteners(model: Model, sequences: Sequence[Tokens], layers: Sequence[int]) -> ByLayer:
    return {n: whitener(fisher) for n, fisher in fisher_matrices(model, sequences, layers).items()}


def fisher_sample(sequences: Sequence[Tokens], width: int) -> list[Tokens]:
    """Six tokens for each dimension, from the longest sequences, where attention matters most."""
    chosen, room = [], 6 * width
    for sequence in sorted(sequences, key=len, reverse=True):
        if room > 0:
            chosen.append(sequence)
            room -= len(sequence)
    return chosen


def cached(
    measure: Callable[[Model, Sequence[Tokens], Sequence[int]], ByLayer],
    model: Model,
    sequences: Sequence[Tokens],
    layers: Sequence[int],
    store: Store,
) -> tuple[ByLayer, bool]:
    """The measurement for each layer, and whether all of it came from the cache."""
    key = cache.digest(sequences)
    names = {n: f"{measure.__name__}-{key}-{n}" for n in layers}
    found = {}
    for layer, name in names.items():
        stored = store.recall(name)
        if ranks.everywhere(stored is not None) and stored:
            found[layer] = stored["matrix"]
    missing = [layer for layer in layers if layer not in found]
    if missing:
        found |= measure(model, sequences, missing)
    for layer in missing if ranks.rank() == 0 else []:
        store.remember(names[layer], {"matrix": found[layer]})
    return found, not missing


def with_ridge(covariance: Tensor) -> Tensor:
    ridged = covariance.clone()
    variances = covariance.diagonal()
    # The median ignores the few huge features; the mean steps in if most features are dead.
    typical = max(variances.median().item(), 1e-3 * variances.mean().item(), 1e-12)
    ridged.diagonal().add_(_RIDGE * typical)
    return ridged


def whitener(fisher: Tensor) -> Tensor:
    """(G + damping)^(-1/2)."""
    values, vectors = torch.linalg.eigh(fisher.double())
    values = values.clamp(min=0) + max(_DAMPING * values.median(), 1e-6 * values.mean(), 1e-20)
    result: Tensor = (vectors * values.rsqrt()) @ vectors.T
    return result.float()
