"""Which rows a step takes, and how they are dealt into micro-batches. No state, so no drift."""

import heapq
import math
import random
from collections.abc import Sequence
from functools import lru_cache


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}-{epoch}").sample(range(count), count)


def batch_at(step: int, count: int, size: int, seed: int) -> list[int]:
    """Row numbers. Each epoch is a fresh shuffle, cut into near-equal batches of at most `size`."""
    parts = math.ceil(count / size)
    epoch, part = divmod(step, parts)
    return _shuffled(count, seed, epoch)[part * count // parts : (part + 1) * count // parts]


def micro_batches(lengths: Sequence[int], budget: int, ranks: int) -> list[list[int]]:
    """Group rows by length into equal loads of at most `budget` tokens, or of one row.

    Every rank gets the same number of groups, so some are empty if rows are few.
    """
    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    rounds = math.ceil(sum(min(length, budget) for length in lengths) / budget / ranks)
    while True:
        groups: list[list[int]] = [[] for _ in range(rounds * ranks)]
        loads = [(0, index) for index in range(len(groups))]
        for row in longest_first:
            load, lightest = loads[0]
            groups[lightest].append(row)
            heapq.heapreplace(loads, (load + lengths[row], lightest))
        if all(load <= budget or len(groups[index]) == 1 for load, index in loads):
            return [sorted(group) for group in groups]
        rounds += 1 + rounds // 8
