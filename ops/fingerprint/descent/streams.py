"""Which coordinates of two residual streams correspond. A thief can shuffle or rotate them."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tllm.ops.fingerprint.descent.layers import NARROWEST, Layers

Reader = Callable[[Tensor], Tensor]  # [units, width] -> [units, coordinates], in float32
Disguise = Literal["none", "shuffled", "rotated"]

COORDINATES = 512
_TOKENS_A_COORDINATE, _FEWEST_TOKENS = 4, 4096
_RIDGE = 1e-3
_CLEAR_SHARE = 0.5  # of a coordinate's fit, that one of the suspect's must give alone
_WELL_FITTED = 0.8  # the share of variance that a rotated copy's embeddings explain at least


@dataclass(frozen=True)
class StreamMap:
    mine: Reader
    theirs: Reader
    disguise: Disguise = "none"


def _picking(coordinates: Tensor, signs: Tensor | float = 1.0) -> Reader:
    return lambda units: units[:, coordinates].float() * signs


def _drawn(width: int, seed: int) -> Tensor:
    return torch.randperm(width, generator=torch.Generator().manual_seed(seed))[:COORDINATES]


def as_stored(mine: Layers, theirs: Layers, seed: int) -> StreamMap:
    read = _picking(_drawn(min(mine.width, theirs.width), seed))
    return StreamMap(read, read)


def _shared_tokens(mine: Layers, theirs: Layers, seed: int) -> list[tuple[int, int]]:
    """Each one's row in both embeddings: by its text, or with no tokenizer by its number."""
    if mine.embedding is None or theirs.embedding is None:
        return []
    ours, others = mine.vocabulary(), theirs.vocabulary()
    rows = mine.embedding.shape[0], theirs.embedding.shape[0]
    if ours and others:
        pairs = [(ours[token], others[token]) for token in ours.keys() & others.keys()]
    else:
        pairs = [(token, token) for token in range(min(rows))]
    pairs = sorted(pair for pair in pairs if pair[0] < rows[0] and pair[1] < rows[1])
    count = max(_TOKENS_A_COORDINATE * theirs.width, _FEWEST_TOKENS)
    return sorted(random.Random(seed).sample(pairs, min(count, len(pairs))))


def _standardise(columns: Tensor) -> Tensor:
    """In place, to columns of mean 0 and length 1. Returns the lengths that they had."""
    lengths: Tensor = columns.sub_(columns.mean(0)).norm(dim=0).clamp(min=1e-30)
    columns /= lengths
    return lengths


def fit_embeddings(
    mine: Layers, theirs: Layers, seed: int
) -> tuple[Tensor, Tensor, Tensor, float] | None:
    """Regress some coordinates of my embeddings on all of the suspect's.

    Returns those coordinates, the standardised coefficients [their width, coordinates], the raw
    ones, and the median share of variance explained, adjusted for chance.
    """
    pairs, chosen = _shared_tokens(mine, theirs, seed), _drawn(mine.width, seed)
    if len(pairs) < 2 * theirs.width:
        return None
    wanted = mine.embeddings([own for own, _ in pairs])[:, chosen]
    given = theirs.embeddings([other for _, other in pairs])
    scales = _standardise(wanted) / _standardise(given)[:, None]
    gram, overlap = given.T @ given, given.T @ wanted
    gram.diagonal().add_(_RIDGE)
    weights = torch.linalg.solve(gram, overlap)
    left = (1 - (weights * overlap).sum(0)) * len(pairs) / (len(pairs) - theirs.width)
    return chosen, weights, weights * scales, 1 - float(left.median())


def undisguised(mine: Layers, theirs: Layers, seed: int) -> StreamMap | None:
    """What the embeddings show was done to the stream, if they show anything."""
    if (fit := fit_embeddings(mine, theirs, seed)) is None:
        return None
    chosen, weights, mixing, explained = fit
    most, sources = weights.square().max(0)
    clear = most > _CLEAR_SHARE * weights.square().sum(0)
    # A suspect that was pruned to a smaller width keeps only some of the coordinates.
    possible = len(chosen) * min(theirs.width / mine.width, 1)
    if clear.sum() >= max(possible / 2, NARROWEST):
        signs = weights.gather(0, sources[None])[0].sign()
        if sources[clear].equal(chosen[clear]) and (signs[clear] > 0).all():
            return None
        read = _picking(sources[clear], signs[clear])
        return StreamMap(_picking(chosen[clear]), read, "shuffled")
    if explained < _WELL_FITTED:
        return None

    def rotate(units: Tensor) -> Tensor:
        return torch.cat([part.float() @ mixing for part in units.split(4096)])

    return StreamMap(_picking(chosen), rotate, "rotated")
