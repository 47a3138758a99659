"""The kernels of csrc/ in plain PyTorch, for machines with no compiler. They give the same words.

csrc/fss.h explains the keys. A node is two words, with its control bit in bit 0.
"""

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

LEAF_BITS = 7
_NODES_AT_ONCE = 2**18


def tree_depth(bits: int, payload: int) -> int:
    return bits if payload else max(bits - LEAF_BITS, 0)


def _tweaked(nodes: Tensor, tweak: Tensor | int) -> Tensor:
    low = nodes[..., 0] & ~3 | tweak
    return torch.stack([low, nodes[..., 1].expand_as(low)], -1)


def _hash(nodes: Tensor, tweak: Tensor | int) -> Tensor:
    blocks = _tweaked(nodes, tweak)
    aes = Cipher(algorithms.AES(bytes(range(16))), modes.ECB()).encryptor()
    encrypted = np.frombuffer(bytearray(aes.update(blocks.numpy().tobytes())), np.int64)
    return blocks ^ torch.from_numpy(encrypted).view(blocks.shape)


def _control(nodes: Tensor) -> Tensor:
    return -(nodes[..., :1] & 1)


def _child(nodes: Tensor, correction: Tensor, side: Tensor) -> Tensor:
    fixed = _hash(nodes, side) ^ _tweaked(correction, correction[..., 0] >> side & 1) & _control(
        nodes
    )
    return fixed & torch.tensor([~2, ~0])


def _leaf(nodes: Tensor, payload: int) -> Tensor:
    if payload == 1:
        return nodes[..., 1:]
    return torch.cat([_hash(nodes, 2), _hash(nodes, 3)], -1)[..., : payload or 2]


def ring_product(left: Tensor, right: Tensor, _path: int) -> Tensor:
    return left @ right.mT


def generate_keys(
    alpha: Tensor, roots0: Tensor, roots1: Tensor, payload: Tensor, bits: int, _path: int
) -> Tensor:
    words, depth = payload.shape[1], tree_depth(bits, payload.shape[1])
    nodes, corrections = torch.stack([_tweaked(roots0, 0), _tweaked(roots1, 1)]), []
    for level in range(depth):
        keep = alpha >> (bits - 1 - level) & 1
        left, right = (torch.bitwise_xor(*_hash(nodes, side)) for side in (0, 1))
        controls = (left[:, 0] & 1 ^ 1 - keep) | (right[:, 0] & 1 ^ keep) << 1
        corrections.append(_tweaked(torch.where(keep[:, None] == 1, left, right), controls))
        nodes = _child(nodes, corrections[-1], keep)
    zero, one = _leaf(nodes, words)
    if words:
        last = (payload - zero + one) * (_control(nodes[1]) | 1)
    else:
        skipped = (alpha & 2 ** (bits - depth) - 1)[:, None] - torch.tensor([0, 64])
        last = zero ^ one ^ torch.where(skipped < 64, -1 << skipped.clamp(0, 63), 0)
    return torch.cat([*corrections, last], 1)


def compare(
    keys: Tensor, roots: Tensor, points: Tensor, bits: int, payload: int, party: int, _path: int
) -> Tensor:
    depth, keys = tree_depth(bits, payload), keys[:, None]
    nodes, below = _tweaked(roots, party)[:, None].expand(*points.shape, 2), torch.tensor(0)
    for level in range(depth):
        side = points >> (bits - 1 - level) & 1
        parents, nodes = nodes, _child(nodes, keys[..., 2 * level : 2 * level + 2], side)
        below = below ^ side & (parents ^ nodes)[..., 0]
    if payload:
        return (below ^ nodes[..., 0]) & 1
    low, high = (_leaf(nodes, 0) ^ keys[..., -2:] & _control(nodes)).unbind(-1)
    place = points & 2 ** (bits - depth) - 1
    inside: Tensor = torch.where(place < 64, low, high) >> place % 64
    return (below ^ inside) & 1


def look_up(
    keys: Tensor,
    roots: Tensor,
    starts: Tensor,
    rows: Tensor,
    table: Tensor,
    bits: int,
    party: int,
    _path: int,
) -> Tensor:
    _, window, payload = table.shape
    sums = []
    for part in torch.arange(len(keys)).split(_NODES_AT_ONCE // window + 1):
        key, nodes = keys[part, None], _tweaked(roots[part], party)[:, None].expand(-1, 2, 2)
        for level, below in enumerate(reversed(range(bits))):
            places = (starts[part, None] >> below & 1) + torch.arange(-(1 - window >> below) + 1)
            parents = nodes.take_along_dim(places[..., None] // 2, 1)
            nodes = _child(parents, key[..., 2 * level : 2 * level + 2], places & 1)
        shares = _leaf(nodes, payload) + (key[..., -payload:] & _control(nodes))
        sums.append((shares * table[rows[part]]).sum((1, 2)))
    return torch.cat(sums)[:, None] * (1 - 2 * party)


def pack(values: Tensor, bits: int) -> Tensor:
    octets = values.numpy().view(np.uint8).reshape(-1, 8)
    packed = np.packbits(np.unpackbits(octets, 1, bits, "little"), bitorder="little")
    return torch.from_numpy(np.pad(packed, (0, -len(packed) % 8)).view(np.int64))


def unpack(packed: Tensor, count: int, bits: int) -> Tensor:
    digits = np.unpackbits(packed.numpy().view(np.uint8), None, count * bits, "little")
    octets = np.packbits(digits.reshape(count, bits), 1, "little")
    return torch.from_numpy(np.pad(octets, ((0, 0), (0, 8 - octets.shape[1]))).view(np.int64)[:, 0])
