"""The write stage: the least change to each layer that maps subjects' keys to their shifts."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tllm.ops.core.errors import RunError
from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.models.forward import Trace, trace
from tllm.ops.core.models.matmul import add_gram, linear
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import batches, pack
from tllm.ops.core.progress import Advance, progress
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.edit.facts.prompts import PromptVariant, Subject
from tllm.ops.edit.matrices import OutputMatrix
from tllm.ops.edit.placement import in_float64, pack_nodes, room_for
from tllm.ops.edit.settings import EditPlan
from tllm.ops.edit.statistics import Statistics, blocks
from tllm.ops.edit.weights import Weights

# AlphaEdit's threshold of 0.02 on GPT-2, as a share of the typical variance so that it transfers.
_NULL_THRESHOLD = 0.7
# Least squares delivers s/(λ + s) of a shift. Asking for more costs less than lowering λ.
_GAIN = 1.3


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    """`right` times the inverse of a positive definite matrix."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        raise RunError(
            "The facts swamp the statistics, so nothing was saved. Raise --covariance-weight."
        )
    return torch.cholesky_solve(right.T, factor).T


@in_float64
def least_squares_update(covariance: Tensor, weight: float, gram: Tensor, cross: Tensor) -> Tensor:
    """MEMIT's Δ = RKᵀ(λC + KKᵀ)⁻¹, from gram = KKᵀ [m, m] and cross = RKᵀ [d, m]."""
    return _solve(gram.add_(covariance, alpha=weight), cross)


def null_space(covariance: Tensor) -> tuple[Tensor, float]:
    """Orthonormal columns that span what text hardly uses, and the variance that bounds it."""
    values, vectors = torch.linalg.eigh(covariance)
    threshold = _NULL_THRESHOLD * max(covariance.diagonal().median().item(), values.median().item())
    return vectors[:, values < threshold], threshold


@in_float64
def null_space_update(covariance: Tensor, weight: float, gram: Tensor, cross: Tensor) -> Tensor:
    """AlphaEdit's Δ, from (Π KKᵀ + βI) Δᵀ = Π KRᵀ, solved inside the range of Π."""
    basis, threshold = null_space(covariance)
    inner = basis.T @ gram @ basis
    inner.diagonal().add_(weight * threshold)
    return _solve(inner, cross @ basis) @ basis.T


@in_float64
def _inverted(covariance: Tensor, keys: Tensor) -> Tensor:
    return _solve(covariance, keys)


@in_float64
def _projected(covariance: Tensor, keys: Tensor) -> Tensor:
    basis, threshold = null_space(covariance)
    return keys @ basis @ basis.T / threshold


@in_float64
def _coefficients(kernel: Tensor, weight: float, residuals: Tensor) -> Tensor:
    kernel.diagonal().add_(weight)
    return _solve(kernel, residuals.T)


def dual_update(
    covariance: Tensor, weight: float, keys: Tensor, residuals: Tensor, *, null: bool
) -> Tensor:
    """Either update as R(λI + KᵀPK)⁻¹KᵀP, from rows of keys [n, m] and residuals [n, d].

    P is C⁻¹, or for the `null` space Π over its threshold. It is applied an expert at a time, so
    nothing is as large as [m, m]. The blocks are solved on the residuals' device.
    """
    apply, device = _projected if null else _inverted, residuals.device
    parts = zip(blocks(covariance), keys.split(covariance.shape[-1], 1), strict=True)
    solved = torch.cat([apply(block, own.to(device)).to(keys.device) for block, own in parts], 1)
    return _coefficients(linear(keys, solved), weight, residuals).to(keys.device) @ solved


def write_shifts(
    model: Model,
    weights: Weights,
    subjects: Sequence[Subject],
    shifts: Tensor,
    kept: Sequence[Subject],
    plan: EditPlan,
    statistics: Statistics,
    resume_state: ResumeState,
) -> None:
    """Update the layers from the lowest up, with keys from the model as edited so far.

    Keys of `kept` subjects, from earlier edits, ask for no change: AlphaEdit's S, for any method.
    """
    null, everyone = plan.method == "alphaedit", [*subjects, *kept]
    mains = [subject.fitted[0] for subject in subjects]
    goals = _states(model, mains, plan.layers[-1], shifts[:, 0]) if plan.paper else None

    def update(index: int, advance: Advance) -> dict[str, Tensor]:
        layer = plan.layers[index]
        if goals is None:
            residuals = _GAIN * shifts[:, index]
        else:
            residuals = (goals - _states(model, mains, plan.layers[-1])) / len(plan.layers[index:])
        matrix, covariance = OutputMatrix(model, layer), statistics.covariance[layer]
        # kᵀC⁻¹k grows with the key's size, and some models' matrices differ in that.
        weight = plan.covariance_weight * (matrix.inputs / model.architecture.mlp_width)
        if covariance.dim() == 3:
            keys, shares, owners = _listed_keys(model, everyone, layer, advance, plan.paper)
            asked = torch.cat([residuals, residuals.new_zeros(len(kept), residuals.shape[1])])
            asked = asked.to(matrix.device)[owners] * shares.to(matrix.device)
            return {"update": dual_update(covariance, weight, keys, asked, null=null)}
        keys, gram = _keys(model, everyone, layer, advance, spread=not plan.paper)
        cross = linear(residuals.to(keys).T.contiguous(), keys[: len(subjects)].T)
        solve = null_space_update if null else least_squares_update
        return {"update": solve(covariance, weight, gram, cross)}

    variants = sum(len(subject.keyed) for subject in [*subjects, *kept])
    with progress("Writing", variants * len(plan.layers)) as advance:
        for index, layer in enumerate(plan.layers):
            name = f"layer-{layer}-{plan.covariance_weight}"
            weights.add(layer, resume_state.once(name, partial(update, index, advance))["update"])


def _keys(
    model: Model, subjects: Sequence[Subject], layer: int, advance: Advance, *, spread: bool
) -> tuple[Tensor, Tensor]:
    """Each subject's mean key [n, m], and KKᵀ.

    The paper fits mean keys alone. With `spread`, every wording's key counts, so the update also
    learns to ignore whatever differs between them.
    """
    matrix = OutputMatrix(model, layer)
    place = room_for(matrix.device, matrix.inputs * (len(subjects) + matrix.inputs))
    means, gram = (
        torch.zeros(n, matrix.inputs, device=place) for n in (len(subjects), matrix.inputs)
    )
    for keys, shares, owners in _each_key(model, subjects, layer, advance, place):
        means.index_add_(0, owners, keys * shares)
        if spread:
            add_gram(gram, keys * shares.sqrt())
    if not spread:
        add_gram(gram, means)
    return means, gram


def _listed_keys(
    model: Model, subjects: Sequence[Subject], layer: int, advance: Advance, means: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of K whose KKᵀ `_keys` would give, the scale that each has, and its subject."""
    matrix, count = OutputMatrix(model, layer), sum(len(subject.keyed) for subject in subjects)
    place = room_for(matrix.device, 3 * count * matrix.inputs)
    found = zip(*_each_key(model, subjects, layer, advance, place), strict=True)
    keys, shares, owners = map(torch.cat, found)
    if not means:
        return keys.mul_(shares.sqrt()), shares.sqrt(), owners.cpu()
    keys = keys.new_zeros(len(subjects), matrix.inputs).index_add_(0, owners, keys.mul_(shares))
    return keys, torch.ones(len(subjects), 1), torch.arange(len(subjects))


def _each_key(
    model: Model, subjects: Sequence[Subject], layer: int, advance: Advance, device: torch.device
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """By batch: wordings' keys [b, m], their shares [b, 1] of their subjects, and those [b]."""
    matrix = OutputMatrix(model, layer)
    variants = [variant for subject in subjects for variant in subject.keyed]
    owners = torch.tensor([i for i, subject in enumerate(subjects) for _ in subject.keyed])
    shares, owners = (1 / torch.bincount(owners))[owners, None].to(device), owners.to(device)
    for batch, found, nodes in _at_subjects(model, variants, layer):
        yield matrix.keys(found.keys[layer][nodes]).to(device), shares[batch], owners[batch]
        advance(len(batch))


def _states(
    model: Model, variants: Sequence[PromptVariant], layer: int, shifts: Tensor | None = None
) -> Tensor:
    """h at each subject, plus its shift. The matrix's output stands in, if it is not added to h."""
    states = torch.zeros(len(variants), model.architecture.width, device=model.device)
    for batch, found, nodes in _at_subjects(model, variants, layer):
        seen = found.states if model.architecture.additive else found.values
        states[batch] = seen[layer][nodes].to(states)
    return states if shifts is None else states + shifts.to(states)


def _at_subjects(
    model: Model, variants: Sequence[PromptVariant], layer: int
) -> Iterator[tuple[list[int], Trace, list[int]]]:
    sequences = [variant.prompt[: variant.at + 1] for variant in variants]

    def run(batch: Sequence[int]) -> tuple[list[int], Trace, list[int]]:
        tree = pack([sequences[i] for i in batch])
        return list(batch), trace(model, tree, [layer]), [path[-1] for path in tree.paths]

    backoff = Backoff()
    for batch in batches(sequences, pack_nodes(model)):
        yield from backoff(run, batch)
