"""Run a folded model in floating point, and note the size of what each operator is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import linear

from tllm.ops.mpc_infer.program.folding import Folded
from tllm.ops.mpc_infer.program.operators import anchors
from tllm.ops.mpc_infer.program.transformer import rotate
from tllm.ops.mpc_infer.protocol.curves import ACTIVATIONS


@dataclass
class RangeTrace:
    logits: Tensor = field(default_factory=lambda: torch.empty(0))
    sizes: dict[str, Tensor] = field(default_factory=dict)  # one number a token
    cached: list[Tensor] = field(default_factory=list)  # each block's keys and values


@torch.no_grad()
def trace(model: Folded, tokens: Sequence[int], prefix: int = 0) -> RangeTrace:
    """`tokens` begin with the prefix, which is `prefix` long."""
    layout, found, positions = model.layout, RangeTrace(), torch.arange(len(tokens))

    def normed(name: str, x: Tensor) -> Tensor:
        squares = x.square().mean(1) + layout.epsilon
        found.sizes |= {f"{name}.square": squares, f"{name}.peak": x.abs().amax(1)}
        return linear(x * squares.rsqrt()[:, None], *model.matrices[name])

    def attention(index: int, x: Tensor) -> Tensor:
        qkv = normed(f"{index}.qkv", x)
        turned = (layout.heads + layout.shared_heads) * layout.head_width
        if layout.llama:
            qkv[:, :turned] = rotate(qkv[:, :turned], model.positions[:, positions])
        found.cached.append(qkv[:, layout.heads * layout.head_width :])
        heads = qkv.unflatten(1, (-1, layout.head_width)).transpose(0, 1)
        shared = heads[layout.heads :].repeat_interleave(layout.heads // layout.shared_heads, 0)
        scores, future = (
            heads[: layout.heads] @ shared[: layout.heads].mT,
            positions > positions[:, None],
        )
        lowest = scores.masked_fill_(future, math.inf).amin(2)
        highest = scores.masked_fill_(future, -math.inf).amax(2)
        anchored = scores.take_along_dim(anchors(positions, prefix)[None], 2).amax(2)
        found.sizes[f"{index}.spread"] = (highest - lowest).amax(0)
        found.sizes[f"{index}.shortfall"] = (highest - anchored).amax(0)
        mixed = scores.mul_(math.log(2)).softmax(2) @ shared[layout.heads :]
        return linear(mixed.transpose(0, 1).flatten(1), *model.matrices[f"{index}.out"])

    x = model.matrices["embed"][0].T[list(tokens)]
    x = x if layout.llama else x + model.positions[positions]
    for index in range(layout.depth):
        x = x + attention(index, x)
        gate, *gated = normed(f"{index}.up", x).split(layout.mlp_width, 1)
        found.sizes[f"{index}.activation"] = gate.abs().amax(1)
        hidden = ACTIVATIONS[layout.activation](gate) * (gated[0] if gated else 1)
        x = x + linear(hidden, *model.matrices[f"{index}.down"])
    found.logits = normed("head", x)
    found.sizes["logits"] = found.logits.amax(1) - found.logits.amin(1)
    return found
