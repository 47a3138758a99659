"""A GPT-2 or Llama model on secret values, with a secret cache of keys and values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tllm.ops.mpc_infer.network.connections import PeerError
from tllm.ops.mpc_infer.program import operators
from tllm.ops.mpc_infer.program.messages import StepMessage
from tllm.ops.mpc_infer.program.plan import (
    ATTENTION,
    EMBEDDING,
    HIDDEN,
    NORMED,
    RESIDUAL,
    ROTATION,
    WIDE,
    Layout,
    NarrowNorm,
    Plan,
    Shapes,
    fractions,
)
from tllm.ops.mpc_infer.protocol.curves import GAPS, HIGH_POWER, LOG, POWER, ROOT, Curve
from tllm.ops.mpc_infer.protocol.engine import Engine
from tllm.ops.mpc_infer.protocol.values import Masked, Secret, join

_ROWS_AT_ONCE = 32  # bounds the keys that the dealer sends in one piece
_PROBABILITY = 17  # fraction bits
_ATTENTION_RING = 48
_VALUE_RANGE = 12  # folding bounds the values


def curves(layout: Layout) -> list[Curve]:
    return [GAPS[layout.activation], POWER, HIGH_POWER, ROOT, LOG]


def table_shapes(layout: Layout) -> Shapes:
    """Public tables. The server makes them, since two machines' floats could round apart."""
    rotation = {"rotation": (2, layout.context, layout.head_width)} if layout.llama else {}
    return {name: shape for c in curves(layout) for name, shape in c.shapes.items()} | rotation


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotary positions: [rows, heads · width] by the [2, rows, width] cosines and sines."""
    heads = x.unflatten(1, (-1, rotation.shape[-1]))
    first, second = heads.chunk(2, -1)
    cos, sin = rotation[:, :, None]
    return torch.flatten(heads * cos + torch.cat([-second, first], -1) * sin, 1)


def read_logits(words: Tensor) -> Tensor:
    return words.sub(1 << WIDE + operators.LOGITS).div(2**operators.LOGITS)


class Transformer:
    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._e, self._plan, self._layout = engine, plan, plan.layout
        self._cache: dict[int, Masked] = {}  # [keys' heads and values', tokens, head width]
        self._answered = False
        self.length = len(plan.prefix)

    def check(self, step: StepMessage) -> None:
        if self.length + step.tokens > self._layout.context or step.answers > step.tokens:
            raise PeerError(f"A session has room for {self._plan.room} tokens, one answer each.")

    def step(
        self,
        step: StepMessage,
        tokens: Sequence[int] = (),
        advance: Callable[[int], None] = lambda _: None,
    ) -> Tensor:
        """Feed tokens, which only the client names. The client gets a row for each answer.

        That row is the vocabulary's size less the best token, or else all the logits.
        """
        self.check(step)
        e, outputs = self._e, []
        e.meter.phase = "decode" if self._answered else "prompt"
        for start in range(0, step.tokens, _ROWS_AT_ONCE):
            rows = min(_ROWS_AT_ONCE, step.tokens - start)
            positions = torch.arange(self.length, self.length + rows, device=e.device)
            x = self._embed(tokens[start : start + rows], positions)
            for index in range(self._layout.depth):
                x += self._attention(index, x, positions)
                x += self._mlp(index, x)
            self.length += rows
            if (skipped := max(step.tokens - step.answers - start, 0)) < rows:
                outputs.append(self._answer(x[skipped:], logits=step.logits))
            advance(rows)
        self._answered |= bool(outputs)
        return torch.cat(outputs) if outputs else e.zeros(0, 1)

    def _linear(self, matrix: str, x: Secret, operator: str = "linear") -> Secret:
        with self._e.meter(operator):
            fraction = fractions(matrix)[1]
            product = Secret(self._e.linear(matrix, x), fraction, x.ring)
            return product + self._e.owned(f"{matrix}.bias", fraction, 1)

    def _norm(self, x: Secret, narrow: NarrowNorm | None, fraction: int) -> Secret:
        with self._e.meter("norm"):
            return operators.norm(self._e, x, narrow, self._layout.epsilon, fraction)

    def _embed(self, tokens: Sequence[int], positions: Tensor) -> Secret:
        e, layout = self._e, self._layout
        hot = e.zeros(len(positions), layout.vocabulary)
        hot[range(len(tokens)), list(tokens)] = 1
        rows = self._linear(
            "embed", Secret(hot, 0, EMBEDDING + layout.embedding_range + 2), "embed"
        )
        with e.meter("embed"):
            x = e.shares(e.mask(rows, rows.ring)).raised(RESIDUAL)
        if layout.llama:
            return x
        return x + e.owned("positions", RESIDUAL, layout.context, 1)[positions]

    def _by_head(self, x: Masked) -> Masked:
        return x.map(lambda t: t.unflatten(-1, (-1, self._layout.head_width)).transpose(-2, -3))

    def _remember(self, index: int, new: Masked) -> tuple[Masked, Masked]:
        """All keys and values so far. The owner worked out the prefix's in the clear."""
        shared = self._layout.shared_heads
        if index not in self._cache:
            shape = len(self._plan.prefix), 2 * shared * self._layout.head_width
            prefix = self._e.owned(f"{index}.prefix", ATTENTION, *shape)
            self._cache[index] = self._by_head(self._e.blind(prefix.modulo(_ATTENTION_RING)))
        cache = self._cache[index] = self._cache[index].followed_by(new)
        return cache.map(lambda t: t[..., :shared, :, :]), cache.map(
            lambda t: t[..., shared:, :, :]
        )

    def _rotated(self, qkv: Secret, positions: Tensor) -> Secret:
        e, layout = self._e, self._layout
        turned = (layout.heads + layout.shared_heads) * layout.head_width
        words = e.shares(e.truncate(qkv[:, :turned], ATTENTION, WIDE)).words
        rotated = Secret(rotate(words, e.tensors["rotation"][:, positions]), ATTENTION + ROTATION)
        return join(e.round(rotated, ATTENTION), qkv[:, turned:])

    def _attention(self, index: int, x: Secret, positions: Tensor) -> Secret:
        e, block, heads = self._e, self._plan.blocks[index], self._layout.heads
        rows, shared = len(positions), self._layout.shared_heads

        def grouped(t: Tensor) -> Tensor:
            return t[..., :heads, :, :].reshape(*t.shape[:-3], shared, -1, t.shape[-1])

        qkv = self._linear(f"{index}.qkv", self._norm(x, block.attention_norm, ATTENTION))
        with e.meter("attention"):
            qkv = e.round(qkv, ATTENTION)
            qkv = self._rotated(qkv, positions) if self._layout.llama else qkv
            opened = self._by_head(e.blind(qkv.modulo(_ATTENTION_RING)))
            keys, values = self._remember(index, opened.map(lambda t: t[..., heads:, :, :]))
            scores = e.matmul(opened.map(grouped), keys).map(lambda t: t.view(heads, rows, -1))
        with e.meter("softmax"):
            chances = operators.softmax(e, scores, positions, block, len(self._plan.prefix))
        with e.meter("attention"):
            weights = e.blind(e.round(chances, _PROBABILITY).modulo(_ATTENTION_RING))
            mixed = e.matmul(weights.map(grouped), values.map(lambda t: t.mT))
            mixed = mixed.map(lambda t: t.view(heads, rows, -1).transpose(0, 1).flatten(1))
            mixed = e.shares(e.truncate(mixed, ATTENTION, _VALUE_RANGE))
        return self._linear(f"{index}.out", mixed)

    def _mlp(self, index: int, x: Secret) -> Secret:
        e, block, layout = self._e, self._plan.blocks[index], self._layout
        up = self._linear(f"{index}.up", self._norm(x, block.mlp_norm, NORMED))
        with e.meter("activation"):
            gate = up[:, : layout.mlp_width]
            if self._plan.silu == "soal":
                hidden = operators.soal_silu(e, gate, block.activation_range)
            else:
                hidden = operators.activation(e, gate, layout.activation, block.activation_range)
        if layout.llama:
            with e.meter("gating"):
                both = join(*(e.round(y, HIDDEN // 2) for y in (hidden, up[:, layout.mlp_width :])))
                opened = e.truncate(both, both.fraction, WIDE)
                left = opened.map(lambda t: t[..., : layout.mlp_width])
                hidden = e.multiply(left, opened.map(lambda t: t[..., layout.mlp_width :]))
        return self._linear(f"{index}.down", hidden)

    def _answer(self, x: Secret, *, logits: bool) -> Tensor:
        e = self._e
        scores = self._linear("head", self._norm(x, self._plan.final_norm, NORMED), "head")
        with e.meter("argmax"):
            if not logits:
                return e.release(operators.argmax(e, scores, self._plan.logit_range))
            # The offset keeps every word above zero, which marks a withheld answer.
            shifted = e.round(scores, operators.LOGITS) + e.constant(2**WIDE, 0)
            return e.release(shifted)
