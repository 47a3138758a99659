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
from tllm.ops.core.models.packing import PACK_NODES, batches, pack
from tllm.ops.core.progress import Advance, progress
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.edit.facts.prompts import PromptVariant, Subject
from tllm.ops.edit.settings import EditPlan
from tllm.ops.edit.statistics import Statistics
from tllm.ops.edit.weights import Weights

# AlphaEdit's threshold of 0.02 on GPT-2, as a share of the typical variance so that it transfers.
_NULL_THRESHOLD = 0.7
# Least squares delivers s/(λ + s) of a shift. Asking for more costs less than lowering λ.
_GAIN = 1.3


def least_squares_update(covariance: Tensor, weight: float, gram: Tensor, cross: Tensor) -> Tensor:
    """MEMIT's Δ = RKᵀ(λC + KKᵀ)⁻¹, from gram = KKᵀ [m, m] and cross = RKᵀ [d, m]."""
    factor, failed = torch.linalg.cholesky_ex(gram.double().add_(covariance, alpha=weight))
    if failed:
        raise RunError(
            "The facts swamp the statistics, so nothing was saved. Raise --covariance-weight."
        )
    return torch.cholesky_solve(cross.T.double(), factor).T.float()


def null_space(covariance: Tensor) -> tuple[Tensor, float]:
    """Orthonormal columns that span what text hardly uses, and the variance that bounds it."""
    values, vectors = torch.linalg.eigh(covariance.double())
    threshold = _NULL_THRESHOLD * max(covariance.diagonal().median().item(), values.median().item())
    return vectors[:, values < threshold], threshold


def null_space_update(covariance: Tensor, weight: float, gram: Tensor, cross: Tensor) -> Tensor:
    """AlphaEdit's Δ, from (Π KKᵀ + βI) Δᵀ = Π KRᵀ, solved inside the range of Π."""
    basis, threshold = null_space(covariance)
    inner = basis.T @ gram.double() @ basis
    identity = torch.eye(len(inner), dtype=inner.dtype)
    update = least_squares_update(identity, weight * threshold, inner, cross.double() @ basis)
    return update @ basis.T.float()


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
    solve = null_space_update if plan.method == "alphaedit" else least_squares_update
    mains = [subject.fitted[0] for subject in subjects]
    goals = _states(model, mains, plan.layers[-1], shifts[:, 0]) if plan.paper else None

    def update(index: int, advance: Advance) -> dict[str, Tensor]:
        layer = plan.layers[index]
        if goals is None:
            residuals = _GAIN * shifts[:, index]
        else:
            residuals = (goals - _states(model, mains, plan.layers[-1])) / len(plan.layers[index:])
        keys, gram = _keys(model, [*subjects, *kept], layer, advance, spread=not plan.paper)
        cross = linear(residuals.T.contiguous(), keys[: len(subjects)].T)
        return {"update": solve(statistics.covariance[layer], plan.covariance_weight, gram, cross)}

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
    size = model.architecture.mlp_width
    variants = [variant for subject in subjects for variant in subject.keyed]
    owners = torch.tensor([i for i, subject in enumerate(subjects) for _ in subject.keyed])
    shares = (1 / torch.bincount(owners))[owners, None]
    means, gram = torch.zeros(len(subjects), size), torch.zeros(size, size)
    for batch, found, nodes in _at_subjects(model, variants, layer):
        keys = found.keys[layer][nodes].float().cpu()
        means.index_add_(0, owners[batch], keys * shares[batch])
        if spread:
            add_gram(gram, keys * shares[batch].sqrt())
        advance(len(batch))
    if not spread:
        add_gram(gram, means)
    return means, gram


def _states(
    model: Model, variants: Sequence[PromptVariant], layer: int, shifts: Tensor | None = None
) -> Tensor:
    """h at each wording's subject, plus its shift. Behind a norm, the MLP's output stands in."""
    states = torch.zeros(len(variants), model.architecture.width)
    for batch, found, nodes in _at_subjects(model, variants, layer):
        seen = found.states if model.architecture.additive else found.values
        states[batch] = seen[layer][nodes].float().cpu()
    return states if shifts is None else states + shifts


def _at_subjects(
    model: Model, variants: Sequence[PromptVariant], layer: int
) -> Iterator[tuple[list[int], Trace, list[int]]]:
    sequences = [variant.prompt[: variant.at + 1] for variant in variants]

    def run(batch: Sequence[int]) -> tuple[list[int], Trace, list[int]]:
        tree = pack([sequences[i] for i in batch])
        return list(batch), trace(model, tree, [layer]), [path[-1] for path in tree.paths]

    backoff = Backoff()
    for batch in batches(sequences, PACK_NODES):
        yield from backoff(run, batch)
