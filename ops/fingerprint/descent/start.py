"""Whether two models began as one: an exact test that shuffling their units does not defeat.

After Zhu et al. (ICML 2025), who match two models' units and compare that with their order. Here
half of the stream's coordinates match the units, and the units then match the other half. Training
treats all coordinates alike, so between independent models that matching is a uniform permutation.
"""

import math
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import cosine_similarity

from tllm.ops.core.progress import progress
from tllm.ops.fingerprint.descent.layers import Layers
from tllm.ops.fingerprint.descent.streams import StreamMap, as_stored, undisguised
from tllm.ops.fingerprint.descent.twins import Twins, balanced

SMALLEST_P = 1e-300
_UNITS, _ALL_UNITS, _MATRICES = 256, 8192, 4  # in a layer, in the model, and read in a layer
_RELATED = 1e-4  # one layer's p-value
_FOUND = 0.3  # the similarity of units that are there, and have not just left a trace
_PLAIN_COPY = 0.9
# Independent models can learn much the same in another basis, so once a rotation is undone, only
# nearly equal weights are evidence.
NEARLY_EQUAL = 0.85


@dataclass(frozen=True)
class LayerMatch:
    layer: int
    their_layer: int  # where most of its units' twins are
    in_place: int  # held-out coordinates that were matched to themselves
    tested: int
    similarity: float  # of twins on those coordinates: the median cosine

    @property
    def p_value(self) -> float:
        return fixed_points_p(self.in_place)

    @property
    def related(self) -> bool:
        return self.p_value <= _RELATED

    @property
    def found(self) -> bool:
        return self.related and self.similarity >= _FOUND


@dataclass(frozen=True)
class SharedStart:
    alignment: StreamMap
    layers: list[LayerMatch]

    @property
    def p_value(self) -> float:
        """Bonferroni's, since the layers share one stream and so are not independent."""
        best = min(match.p_value for match in self.layers)
        return min(max(len(self.layers) * best, SMALLEST_P), 1.0)

    @property
    def similarity(self) -> float:
        return float(torch.tensor([match.similarity for match in self.layers]).quantile(0.5))


def fixed_points_p(count: int) -> float:
    """A bound on the chance that a uniform permutation has that many: 1 / count!."""
    return max(math.exp(-math.lgamma(count + 1)), SMALLEST_P)


def fixed_points(ours: Tensor, theirs: Tensor, chance: torch.Generator) -> int:
    """Of the best matching of columns. They are shuffled first, or ties would fall in place."""
    order = torch.randperm(ours.shape[1], generator=chance)
    _, matched = linear_sum_assignment((ours.T @ theirs[:, order]).numpy(), maximize=True)
    return int((order[matched] == torch.arange(len(order))).sum())


def _sample(mine: Layers, layer: int, alignment: StreamMap, chance: torch.Generator) -> Tensor:
    keys = mine.oblong(layer)
    keys = [keys[at] for at in torch.randperm(len(keys), generator=chance)[:_MATRICES]]
    units = torch.cat([balanced(alignment.mine(next(mine.units(key)))) for key in keys])
    count = min(_UNITS, _ALL_UNITS // len(mine.testable))
    return units[torch.randperm(len(units), generator=chance)[:count]]


def compare(mine: Layers, theirs: Layers, alignment: StreamMap, seed: int) -> SharedStart:
    chance, samples = torch.Generator().manual_seed(seed + 1), []
    with progress("Matching units", len(mine.testable) + len(theirs.testable)) as advance:
        for layer in mine.testable:
            samples.append(_sample(mine, layer, alignment, chance))
            advance(1)
        half = samples[0].shape[1] // 2
        twins = Twins(torch.cat(samples), half)
        for layer in theirs.testable:
            for key in theirs.oblong(layer):
                twins.offer(balanced(alignment.theirs(next(theirs.units(key)))), layer)
            advance(1)
    sizes, matches = list(map(len, samples)), []
    for layer, ours, others, places in zip(
        mine.testable, samples, twins.units.split(sizes), twins.layers.split(sizes), strict=True
    ):
        ours, others = ours[:, half:], others[:, half:]
        similarity = float(cosine_similarity(ours, others).median())
        counts = alignment.disguise != "rotated" or similarity >= NEARLY_EQUAL
        in_place = fixed_points(ours, others, chance) if counts else 0
        place = max(int(places.mode().values), theirs.testable[0])
        matches.append(LayerMatch(layer, place, in_place, ours.shape[1], similarity))
    return SharedStart(alignment, matches)


def shared_start(mine: Layers, theirs: Layers, seed: int) -> SharedStart:
    """With the streams as they are stored, or else as the embeddings line them up."""
    plain = compare(mine, theirs, as_stored(mine, theirs, seed), seed)
    if plain.similarity >= _PLAIN_COPY or (other := undisguised(mine, theirs, seed)) is None:
        return plain
    undone = compare(mine, theirs, other, seed)
    better = undone.similarity > plain.similarity and any(m.related for m in undone.layers)
    return undone if better else plain
