"""Pure equilibria and the optimum: by enumeration, or for a large game by best response."""

import math
from dataclasses import dataclass
from itertools import chain, combinations_with_replacement, islice
from random import Random

import numpy as np

from tllm.ops.market.game import Game, Profile, Profiles

MOST_WORK = 2 * 10**9  # rival line-ups, times types, times models and platforms together
MOST_LISTED = 1000
_MOST_LINE_UPS = 5 * 10**6
_CELLS = 2**16  # of a chunk, which then stays in the processor's cache
_STARTS, _MOST_MOVES = 32, 20_000


@dataclass(frozen=True)
class Solution:
    equilibria: list[Profile]  # sorted within, and worst for users first
    count: int  # of all that were found
    cycle: list[Profile]  # if there is no equilibrium
    optimum: Profile
    exhaustive: bool


def _line_ups(game: Game) -> int:
    return math.comb(len(game.models) + game.platforms - 2, game.platforms - 1)


def is_enumerable(game: Game) -> bool:
    work = _line_ups(game) * len(game.types) * (len(game.models) + game.platforms)
    return _line_ups(game) <= _MOST_LINE_UPS and work <= MOST_WORK


def _enumerate(game: Game) -> tuple[Profiles, Profile]:
    """Platforms are alike, so a best reply is found once for each multiset of rivals."""
    count, others, total = len(game.models), game.platforms - 1, _line_ups(game)
    steps = np.array([[math.comb(m + i, i + 1) for m in range(count)] for i in range(others)], int)

    def place(rivals: Profiles) -> Profiles:
        """A sorted multiset's number, in the combinatorial number system."""
        found: Profiles = steps.reshape(others, count)[np.arange(others), rivals].sum(1)
        return found

    supply, size = combinations_with_replacement(range(count), others), _CELLS // count + 1
    best = np.empty(total)
    candidates: list[Profiles] = []
    optimum: tuple[float, Profile] = (-1.0, ())
    for start in range(0, total, size):
        rows = min(size, total - start)
        flat = np.fromiter(chain.from_iterable(islice(supply, rows)), int, rows * others)
        payoff, welfare = game.replies(rivals := flat.reshape(rows, others))
        best[place(rivals)] = top = payoff.max(1)
        # Each profile arises once: as its highest-numbered model's reply to the rest.
        last = np.arange(count) >= rivals.max(1, initial=0)[:, None]
        row, reply = np.nonzero(last & (payoff >= top[:, None] - game.tolerance))
        candidates.append(np.column_stack([rivals[row], reply]).astype(np.int32))
        at, model = divmod(int(welfare.argmax()), count)
        optimum = max(optimum, (welfare[at, model], (*rivals[at].tolist(), model)))
    stable = []
    for profiles in candidates:
        payoffs, kept = game.payoffs(profiles), np.ones(len(profiles), bool)
        for platform in range(others):
            wanted = best[place(np.delete(profiles, platform, 1))]
            kept &= payoffs[:, platform] >= wanted - game.tolerance
        stable.append(profiles[kept])
    return np.concatenate(stable), optimum[1]


def _rivals(profile: Profile, mover: int) -> Profiles:
    return np.array([profile[:mover] + profile[mover + 1 :]], int)


def best_response_path(game: Game, start: Profile, *, for_users: bool = False) -> list[Profile]:
    """Where moves in turn end: one profile, a cycle of several, or none if they take too long.

    A platform stays put on a tie. With `for_users` it seeks their welfare and not its payoff.
    """
    seen: dict[tuple[Profile, int], int] = {}
    state = (start, 0)
    while state not in seen:
        if len(seen) == _MOST_MOVES:
            return []
        seen[state], (profile, mover) = len(seen), state
        gains = game.replies(_rivals(profile, mover))[for_users][0]
        if gains.max() > gains[profile[mover]] + game.tolerance:
            profile = (*profile[:mover], int(gains.argmax()), *profile[mover + 1 :])
        state = (profile, (mover + 1) % game.platforms)
    loop = [profile for profile, _ in list(seen)[seen[state] :]]
    return [p for p, after in zip(loop, loop[1:] + loop[:1], strict=True) if p != after] or loop[:1]


def _search(game: Game, seed: int) -> tuple[Profiles, Profile]:
    chance, numbers = Random(seed), range(len(game.models))
    starts = [(0,) * game.platforms]
    starts += [tuple(chance.choices(numbers, k=game.platforms)) for _ in range(_STARTS)]
    ends = [best_response_path(game, start) for start in starts]
    found = sorted({tuple(sorted(path[0])) for path in ends if len(path) == 1})
    climbed = [p for s in starts + found for p in best_response_path(game, s, for_users=True)]
    optimum = climbed[game.payoffs(np.array(climbed)).sum(1).argmax()]
    return np.array(found, int).reshape(-1, game.platforms), optimum


def solve(game: Game, seed: int = 0) -> Solution:
    exhaustive = is_enumerable(game)
    found, optimum = _enumerate(game) if exhaustive else _search(game, seed)
    parts = np.array_split(found, len(found) // _CELLS + 1)
    welfare = np.concatenate([game.payoffs(part).sum(1) for part in parts])
    listed = found[np.argsort(welfare.round(12), kind="stable")[:MOST_LISTED]].tolist()
    cycle = [] if listed else best_response_path(game, (0,) * game.platforms)
    return Solution(list(map(tuple, listed)), len(found), cycle, tuple(sorted(optimum)), exhaustive)
