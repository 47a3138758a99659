"""Which other models can stand for the innocent ones. A p-value is only as good as they are."""

import random
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from tllm.ops.core.checkpoints.tensor_files import FLOAT_TYPES, StoredTensor
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.stored_weights import read_tensor
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import progress
from tllm.ops.core.text.seed_prompts import TEXT_STARTS
from tllm.ops.fingerprint import inputs
from tllm.ops.fingerprint.bases import Base
from tllm.ops.fingerprint.probes import CausalProbe, ImageProbe, load_probe
from tllm.ops.fingerprint.subjects import ModelSource, Population, open_subject, split

_PANEL = 64  # queries
_FARTHER = 1.4  # times the distance to a model's nearest neighbour
_SPREAD_RATIO, _LOSS_RATIO = 1.5, 1.25
_MATRICES, _RELATED = 5, 0.3
_NUMBERED = re.compile(r"(?<=\.)\d+\..*")


def _within(values: Tensor, ratio: float) -> Tensor:
    return (values[1:] <= ratio * values[0]) & (values[0] <= ratio * values[1:])


def comparable(outputs: Tensor, losses: Tensor) -> list[bool]:
    """For each model after the first, which is mine, from [models, numbers] and [models].

    Runs of one recipe are all about as far from each other. So a model is comparable if it is
    nearly as close to mine as either is to any model, is as sure of itself, and is as good.
    """
    distances = torch.cdist(outputs, outputs).fill_diagonal_(torch.inf)
    nearest = distances.amin(1)
    near = distances[0, 1:] <= _FARTHER * nearest[1:].minimum(nearest[0])
    alike = _within(outputs.norm(dim=1), _SPREAD_RATIO) & _within(losses, _LOSS_RATIO)
    return (near & alike).tolist()


@torch.no_grad()
def _peers(
    mine: ModelSource, others: Sequence[ModelSource], corpus: Sequence[str], options: RunOptions
) -> list[ModelSource]:
    """On random queries, since a key's own are chosen to set my model apart."""
    panel: Any = None
    chance, outputs, losses = random.Random(options.seed), [], []
    with progress("Comparing the models", 1 + len(others)) as advance:
        for model in (mine, *others):
            probe = load_probe(model, mine.labels or inputs.NEXT_WORDS, options)
            if panel is None and isinstance(probe, ImageProbe):
                panel = inputs.random_images(_PANEL, probe.shape, chance)
            elif panel is None:
                panel = inputs.strings(_PANEL, corpus, chance)
            outputs.append(probe.scores(panel))
            losses.append(probe.loss(TEXT_STARTS) if isinstance(probe, CausalProbe) else 1.0)
            advance(1)
    found = torch.stack(outputs)
    # With few labels, their biases can outweigh all the rest, and they differ widely by chance.
    views = (found, found - found.mean(1, keepdim=True))
    alike = [comparable(view.flatten(1), torch.tensor(losses)) for view in views]
    return [other for other, *kept in zip(others, *alike, strict=True) if any(kept)]


def _by_role(tensors: Mapping[str, StoredTensor]) -> dict[object, StoredTensor]:
    """Saving a model again can change the start of its names."""
    return {
        (match[0], tensor.shape): tensor
        for name, tensor in tensors.items()
        if (match := _NUMBERED.search(name)) and name.endswith("weight")
        if len(tensor.shape) > 1 and tensor.dtype in FLOAT_TYPES
    }


def share_a_start(ours: Mapping[str, StoredTensor], theirs: Mapping[str, StoredTensor]) -> bool:
    """For models that the owner chose, and that nobody has disguised."""
    first, second = _by_role(ours), _by_role(theirs)
    common = [role for role in first if role in second]
    cosines = []
    for role in common[:: max(len(common) // _MATRICES, 1)]:
        a, b = (read_tensor(side[role]).float().flatten() for side in (first, second))
        cosines.append(cosine_similarity(a - a.mean(), b - b.mean(), dim=0))
    return bool(cosines and torch.stack(cosines).median() > _RELATED)


def _as_negative(base: Base | None, mine: ModelSource) -> list[ModelSource]:
    with suppress(InputError):  # a classifier's base has no labels, so it is no suspect
        if base and base.files:
            (parent := open_subject(base.files.folder)).check_like(mine.kind, mine.labels)
            return [parent]
    return []


def arrange(
    mine: ModelSource,
    snapshots: list[ModelSource],
    others: list[ModelSource],
    *,
    base: Base | None,
    fit: int | None,
    corpus: Sequence[str],
    options: RunOptions,
) -> Population:
    """Only peers calibrate, and all the other models are fitted on.

    A fine-tune's peers are the other fine-tunes of its base, which would else pass for copies.
    """
    kin = [other for other in others if share_a_start(mine.files.tensors, other.files.tensors)]
    parent = _as_negative(base, mine) if kin else []  # with no kin there is no verdict anyway
    hashes = {model.weights_hash for model in parent}
    named = [other for other in others if other.weights_hash not in hashes]
    kin = [other for other in kin if other in named]
    candidates = kin if base or kin else named
    peers = _peers(mine, candidates, corpus, options) if len(candidates) > 1 else candidates
    spare = len(named) - len(peers) + len(parent)
    calibrating = others[fit:] if fit else split(peers, options.seed, spare)[1]
    calibrating = [other for other in calibrating if other in peers]
    return Population(
        mine,
        snapshots,
        [*parent, *(other for other in named if other not in calibrating)],
        calibrating,
        base.name if base else f"the same model as {kin[0].name}" if kin else None,
        [other for other in candidates if other not in peers],
    )
