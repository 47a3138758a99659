"""Many token sequences as one prefix tree: no padding, and a shared beginning stands once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tllm.ops.core.text.tokens import common_length

Tokens = Sequence[int]
PACK_NODES = 512  # enough rows for fast products, few enough that dense attention stays cheap
_MOST_PADDED = 4096  # tokens in a stock pass of several rows


@dataclass(frozen=True)
class Pack:
    """T nodes, each a token that sees only its ancestors."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    parents: list[int]  # -1 for a first token
    paths: list[list[int]]  # the nodes of each sequence

    @cached_property
    def visible(self) -> Tensor:
        """[T, T] bool; row i marks node i and its ancestors."""
        visible = np.eye(len(self.parents), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                visible[node] |= visible[parent]
        return torch.from_numpy(visible)


def pack(sequences: Sequence[Tokens], forks: Sequence[tuple[int, int]] | None = None) -> Pack:
    """Merge sequences into a tree.

    A fork (position, owner) shares that sequence's nodes from `position` on only with sequences
    of the same owner, so that a change made there reaches no one else.
    """
    nodes: dict[tuple[int, int, int | None], int] = {}
    tokens: list[int] = []
    positions, parents, paths = [], [], []
    for index, sequence in enumerate(sequences):
        fork, owner = forks[index] if forks else (-1, None)
        path, parent = [], -1
        for position, token in enumerate(sequence):
            node = nodes.setdefault(
                (parent, token, owner if position == fork else None), len(nodes)
            )
            if node == len(tokens):
                tokens.append(token)
                positions.append(position)
                parents.append(parent)
            path.append(parent := node)
        paths.append(path)
    return Pack(torch.tensor(tokens), torch.tensor(positions), parents, paths)


@dataclass(frozen=True)
class PaddedRows:
    """Some of a pack's sequences, padded on the right for one stock pass."""

    tokens: Tensor  # [rows, length]
    nodes: Tensor  # [rows, length]; -1 at padding, and at nodes that are not wanted
    new_places: Tensor  # in the flattened rows, one for each node that no earlier pass had
    new_nodes: Tensor
    count: int  # of nodes, in all the passes
    is_first: bool


def as_rows(pack: Pack, wanted: Tensor | None, reach: int, one_pass: bool) -> Iterator[PaddedRows]:
    """Passes that cover the nodes, or the `wanted` ones, which are then numbered in that order.

    Like lengths go together, and a sequence longer than `reach` goes alone.
    """
    nodes = range(len(pack.parents)) if wanted is None else wanted.tolist()
    numbers, tokens = {node: number for number, node in enumerate(nodes)}, pack.tokens.tolist()
    cut = (
        path[: max((at + 1 for at, n in enumerate(path) if n in numbers), default=0)]
        for path in pack.paths
    )
    groups: list[list[list[int]]] = []
    covered: set[int] = set()
    for path in sorted(filter(None, cut), key=len, reverse=True):
        if path[-1] in covered:
            continue
        covered.update(path)
        longest = len(groups[-1][0]) if groups else 0
        suits = longest <= min(reach, 2 * len(path) + 8)
        if groups and (one_pass or (suits and longest * len(groups[-1]) < _MOST_PADDED)):
            groups[-1].append(path)
        else:
            groups.append([path])
    done = {-1}
    for group in groups:
        padded = [path + [-1] * (len(group[0]) - len(path)) for path in group]
        found = [[numbers.get(node, -1) for node in row] for row in padded]
        flat = enumerate(number for row in found for number in row)
        new = {number: place for place, number in flat if number not in done}
        done.update(new)
        yield PaddedRows(
            torch.tensor([[tokens[node] for node in row] for row in padded]),
            torch.tensor(found),
            torch.tensor(list(new.values())),
            torch.tensor(list(new)),
            len(numbers),
            group is groups[0],
        )


def batches(sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Indices in groups of about `budget` nodes. Sorting brings shared starts together."""
    batch: list[int] = []
    used = 0
    previous: Tokens = ()
    for index in sorted(range(len(sequences)), key=lambda i: tuple(sequences[i])):
        sequence = sequences[index]
        new = len(sequence) - common_length(previous, sequence)
        if batch and used + new > budget:
            yield batch
            batch, used, new = [], 0, len(sequence)
        batch.append(index)
        used += new
        previous = sequence
    if batch:
        yield batch
