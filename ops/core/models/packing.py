"""Many token sequences as one prefix tree: no padding, and a shared beginning stands once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tllm.ops.core.text.tokens import common_length

Tokens = Sequence[int]
PACK_NODES = 512  # enough rows for fast products, few enough that dense attention stays cheap


@dataclass(frozen=True)
class Pack:
    """T nodes, each a token that sees only its ancestors."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    visible: Tensor  # [T, T] bool; row i marks node i and its ancestors
    paths: list[list[int]]  # the nodes of each sequence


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
    visible = np.eye(len(tokens), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            visible[node] |= visible[parent]
    return Pack(torch.tensor(tokens), torch.tensor(positions), torch.from_numpy(visible), paths)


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
