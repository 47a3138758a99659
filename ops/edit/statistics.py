"""What ordinary text looks like at each edited matrix, on its way in and on its way out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tllm.ops.core import ranks
from tllm.ops.core.models.devices import Backoff, run_batches
from tllm.ops.core.models.forward import final_states, mlp_inputs, shifting, trace
from tllm.ops.core.models.matmul import add_gram
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, batches, pack
from tllm.ops.core.progress import progress
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.cache import Store
from tllm.ops.edit.experts import RoutedProjection
from tllm.ops.edit.matrices import OutputMatrix
from tllm.ops.edit.placement import by_device, in_float64, pack_nodes, resting, room_for

_FISHER_NODES = (256, 768)  # the backward pass keeps every activation, so these packs are smaller
_INPUT_TOKENS = 12_000
_RUN = 24  # tokens
_RIDGE = 0.02  # of the typical variance; keeps C invertible and covers tokens never sampled
_DAMPING = 0.2  # of the Fisher matrix's median eigenvalue

ByLayer = dict[int, Tensor]


@dataclass(frozen=True)
class Statistics:
    """A change Δ to a layer costs about ½ tr(Δᵀ G Δ C) nats a token (the K-FAC estimate)."""

    covariance: ByLayer  # C, the mean of kkᵀ: [m, m], or its diagonal blocks by expert
    whitener: ByLayer  # G^(-1/2), [d, d], where G is the Fisher matrix of the layer's output


def blocks(covariance: Tensor) -> Tensor:
    """[blocks, size, size]. A dense matrix's covariance is one block."""
    return covariance.view(-1, *covariance.shape[-2:])


@in_float64
def _cholesky(matrix: Tensor) -> Tensor:
    factor: Tensor = torch.linalg.cholesky(matrix)
    return factor


def factor(covariance: Tensor, device: torch.device) -> Tensor:
    """Lower triangular L with LLᵀ = C, by block. It is computed on `device`, and lies with C."""
    found = [_cholesky(block.to(device)).to(covariance.device) for block in blocks(covariance)]
    return torch.stack(found) if len(found) > 1 else found[0][None]


def times_inverse(rows: Tensor, triangles: Tensor, *, upper: bool) -> Tensor:
    """Rows [n, m] times the inverse of a matrix with these triangles on its diagonal."""
    split = rows.to(triangles.device).unflatten(1, (len(triangles), -1)).transpose(0, 1)
    solved: Tensor = torch.linalg.solve_triangular(triangles, split, upper=upper, left=False)
    return solved.transpose(0, 1).flatten(1).to(rows.device)


def covariances(model: Model, sequences: Sequence[Tokens], layers: Sequence[int]) -> ByLayer:
    """The mean of kkᵀ over every token, with no mean subtracted. Ranks share the work."""
    return {
        layer: resting(found, OutputMatrix(model, layer).device)
        for layer, found in each_covariance(model, sequences, layers, "Statistics")
    }


def each_covariance(
    model: Model, sequences: Sequence[Tokens], layers: Sequence[int], task: str
) -> Iterator[tuple[int, Tensor]]:
    """As `covariances`. Each pass over the text serves as many layers as the devices can hold."""
    matrices = {layer: OutputMatrix(model, layer) for layer in sorted(layers)}
    mine = ranks.my_share(list(batches(sequences, pack_nodes(model))))
    backoff, sums, tokens = Backoff(), dict[int, Tensor](), sum(map(len, sequences))

    def keys_of(batch: Sequence[int]) -> tuple[ByLayer, Tensor]:
        tree = pack([sequences[i] for i in batch])
        # A node that several sequences share counts once for each.
        uses = torch.bincount(torch.tensor([node for path in tree.paths for node in path]))
        return trace(model, tree, list(sums)).keys, uses.sqrt().to(model.device)

    while matrices:
        for layer, matrix in matrices.items():
            held = sum(total.numel() for total in sums.values() if total.device == matrix.device)
            place = room_for(matrix.device, held // 2 + matrix.covariance_shape.numel())
            if sums and place != matrix.device:
                break
            sums[layer] = torch.zeros(matrix.covariance_shape, device=place)
        with progress(task, len(mine)) as advance:
            for batch in mine:
                for found, scales in backoff(keys_of, batch):
                    for layer, keys in found.items():
                        matrices[layer].add_covariance(sums[layer], keys, scales)
                advance(1)
        for layer in list(sums):
            del matrices[layer]
            yield layer, _over_ranks(sums.pop(layer)).div_(tokens)


def _over_ranks(total: Tensor) -> Tensor:
    """Through the CPU, since the ranks may not all have had room on their devices."""
    return ranks.total(total.cpu()).to(total.device) if ranks.world_size() > 1 else total


def inputs(model: Model, sequences: Sequence[Tokens], layers: Sequence[int]) -> ByLayer:
    """The MLPs' inputs [tokens, d] on a part of the text."""
    chosen = sequences[:: 1 + sum(map(len, sequences)) // _INPUT_TOKENS]

    place = room_for(model.device, 4 * len(layers) * _INPUT_TOKENS * model.architecture.width)

    def inputs_of(batch: Sequence[int]) -> ByLayer:
        found = mlp_inputs(model, pack([chosen[i] for i in batch]), layers)
        return {layer: rows.to(place) for layer, rows in found.items()}

    found = run_batches(inputs_of, batches(chosen, pack_nodes(model)), "Ordinary states")
    return {layer: torch.cat([part[layer] for part in found]) for layer in layers}


def fisher_matrices(model: Model, sequences: Sequence[Tokens], layers: Sequence[int]) -> ByLayer:
    """The mean of ggᵀ, where g is the gradient of next-token loss at the layer's output.

    An edit disturbs nearby tokens alike, and such errors add up. So a third of the mean comes
    from sums of g over runs of tokens. Position 0, which edits hardly touch, is left out.
    """
    width, devices = model.architecture.width, {n: OutputMatrix(model, n).device for n in layers}
    sums = {layer: torch.zeros(width, width, device=device) for layer, device in devices.items()}

    def gradients_of(batch: Sequence[int]) -> list[Tensor]:
        tree = pack([sequences[i] for i in batch], [(0, i) for i in batch])
        shifts = {
            layer: torch.zeros(len(tree.tokens), width, device=device, requires_grad=True)
            for layer, device in devices.items()
        }
        with shifting(model, shifts):
            final = final_states(model, tree)
        logits = model.logits(final[[node for path in tree.paths for node in path[:-1]]])
        labels = tree.tokens[[node for path in tree.paths for node in path[1:]]]
        loss = nn.functional.cross_entropy(logits, labels.to(logits.device), reduction="sum")
        gradients = torch.autograd.grad(loss, list(shifts.values()))
        runs = [path[at : at + _RUN] for path in tree.paths for at in range(1, len(path), _RUN)]
        nodes = [node for run in runs for node in run]
        owners = torch.tensor([index for index, run in enumerate(runs) for _ in run])
        found = []
        for rows in (gradient[nodes] for gradient in gradients):
            summed = rows.new_zeros(len(runs), width).index_add_(0, owners.to(rows.device), rows)
            found.append(torch.cat([rows * (2 / 3) ** 0.5, summed * (1 / 3) ** 0.5]))
        return found

    mine = ranks.my_share(list(batches(sequences, by_device(model, *_FISHER_NODES))))
    backoff = Backoff()
    with progress("Sensitivity", len(mine)) as advance:
        for batch in mine:
            for gradients in backoff(gradients_of, batch):
                for total, rows in zip(sums.values(), gradients, strict=True):
                    add_gram(total, rows)
            advance(1)
    tokens = sum(map(len, sequences))
    return {layer: _over_ranks(total).div_(tokens) for layer, total in sums.items()}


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
    routed = {n: isinstance(model.architecture.projection(n), RoutedProjection) for n in layers}
    names = {n: f"{measure.__name__}-{key}{'-experts' * routed[n]}-{n}" for n in layers}
    found = {}
    for layer, name in names.items():
        stored = store.recall(name)
        if ranks.everywhere(stored is not None) and stored:
            found[layer] = resting(stored["matrix"], OutputMatrix(model, layer).device)
    missing = [layer for layer in layers if layer not in found]
    if missing:
        found |= measure(model, sequences, missing)
    for layer in missing if ranks.rank() == 0 else []:
        store.remember(names[layer], {"matrix": found[layer]})
    return found, not missing


def with_ridge(covariance: Tensor) -> Tensor:
    """Changes the covariance, which may be too large to copy."""
    variances = blocks(covariance).diagonal(dim1=1, dim2=2)
    # The median ignores the few huge features; the mean steps in if most features are dead.
    median = variances.median(1).values.mean().item()
    variances.add_(_RIDGE * max(median, 1e-3 * variances.mean().item(), 1e-12))
    return covariance


@in_float64
def whitener(fisher: Tensor) -> Tensor:
    """(G + damping)^(-1/2)."""
    values, vectors = torch.linalg.eigh(fisher)
    values = values.clamp(min=0) + max(_DAMPING * values.median(), 1e-6 * values.mean(), 1e-20)
    result: Tensor = (vectors * values.rsqrt()) @ vectors.T
    return result
