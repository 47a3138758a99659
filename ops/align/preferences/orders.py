"""Rankings cut into ordered triples and pairs, which can be counted for any set of respondents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from tllm.ops.align.preferences.reading import Ranking
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.progress import warn

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
MOST_ITEMS = 500
_MOST_TRIPLES = 8 * 10**6  # beyond this, each long ranking gives a random share of its own


@dataclass(frozen=True)
class Counts:
    """How often each order was given. Pairs come only from rankings that hold no untied triple."""

    items: int
    triples: Ints  # [orders, 3], best first
    of_triples: Floats
    pairs: Ints  # [orders, 2]
    of_pairs: Floats

    @property
    def total(self) -> float:
        return float(self.of_triples.sum() + self.of_pairs.sum())

    @property
    def wins(self) -> Floats:
        """[i, j]: how often i came before j, in a triple or a pair."""
        wins = np.zeros((self.items, self.items))
        np.add.at(wins, tuple(self.pairs.T), self.of_pairs)
        for a, b in combinations(self.triples.T, 2):
            np.add.at(wins, (a, b), self.of_triples)
        return wins


class _Tally:
    def __init__(self, parts: list[Ints], size: int, items: int) -> None:
        """Each row of a part is a respondent, and then an order."""
        rows = np.concatenate([np.empty((0, size + 1), int), *parts])
        codes, self._kinds = np.unique(
            np.ravel_multi_index(rows.T[1:], [items] * size), return_inverse=True
        )
        self._orders = np.column_stack(np.unravel_index(codes, [items] * size))
        self._people = rows[:, 0].copy()

    def __call__(self, weights: Floats) -> tuple[Ints, Floats]:
        counts = np.bincount(self._kinds, weights[self._people], len(self._orders))
        return self._orders[counts > 0], counts[counts > 0].astype(float)


def _places(length: int, size: int, rows: int, most: int, chance: np.random.Generator) -> Ints:
    """[rows, chosen, size]: every choice of places in a ranking, or `most` at random."""
    if math.comb(length, size) <= most:
        every = np.array(list(combinations(range(length), size)), int).reshape(-1, size)
        return np.broadcast_to(every, (rows, *every.shape))
    return np.sort(chance.integers(length, size=(rows, most, size)))  # repeats drop out as ties


class Orders:
    def __init__(self, rankings: Sequence[Ranking], items: Sequence[str], seed: int = 0) -> None:
        number, self._items = {name: at for at, name in enumerate(items)}, len(items)
        named: dict[object, int] = {}
        people = [named.setdefault(r.respondent or at, len(named)) for at, r in enumerate(rankings)]
        self.people, self.respondents = np.array(people), len(named)
        by_length: dict[int, list[int]] = {}
        for at, ranking in enumerate(rankings):
            by_length.setdefault(len(ranking.items), []).append(at)
        found: dict[int, list[Ints]] = {3: [], 2: []}
        chance, most = np.random.default_rng(seed), max(_MOST_TRIPLES // len(rankings), 20)
        for length, rows in by_length.items():
            ranked = np.array([[number[name] for name in rankings[at].items] for at in rows], int)
            levels = np.array([rankings[at].levels or range(length) for at in rows])
            unused, index = np.ones(len(rows), bool), np.arange(len(rows))[:, None, None]
            for size, parts in found.items():
                places = _places(length, size, len(rows), most, chance)
                untied = np.diff(levels[index, places]).all(2) & unused[:, None]
                owners = self.people[rows][untied.nonzero()[0]]
                parts.append(np.column_stack([owners, ranked[index, places][untied]]))
                unused[untied.any(1)] = False
        self._tallies = [_Tally(parts, size, len(items)) for size, parts in found.items()]

    def counts(self, weights: Floats | None = None) -> Counts:
        """`weights` are the respondents'."""
        each = np.ones(self.respondents) if weights is None else weights
        return Counts(self._items, *self._tallies[0](each), *self._tallies[1](each))


def item_names(rankings: Sequence[Ranking]) -> list[str]:
    """Sorted, with numbers in their own order."""
    names = {name for ranking in rankings for name in ranking.items}
    if not 2 <= len(names) <= MOST_ITEMS:
        raise InputError(f"The rankings have {len(names)} item(s). tllm takes 2 to {MOST_ITEMS}.")
    return sorted(names, key=lambda name: (len(name) if name.isdecimal() else math.inf, name))


def check_compared(counts: Counts, rankings: Sequence[Ranking], items: Sequence[str]) -> None:
    wins = counts.wins
    groups = connected_components(wins > 0, directed=False)[1]
    main = np.bincount(groups).argmax()
    apart = [name for name, group in zip(items, groups, strict=True) if group != main]
    anchor = items[groups.tolist().index(main)]
    refuse_all(
        [
            f"{next(r.where for r in rankings if name in r.items)}: {name!r} is never compared "
            f"with {anchor!r}, even through other items. Rank them together, or remove it."
            for name in apart
        ]
    )
    if len(unmet := np.argwhere(np.triu(wins + wins.T == 0, 1))):
        a, b = (items[at] for at in unmet[0])
        warn(f"{len(unmet)} pair(s), like {a!r} and {b!r}, never meet, so their link is a guess.")
    for verb, totals in (("wins", wins.sum(0)), ("loses", wins.sum(1))):
        for at in np.flatnonzero(totals == 0)[:3].tolist():
            warn(f"{items[at]!r} always {verb}, so only a weak prior keeps its mean finite.")
