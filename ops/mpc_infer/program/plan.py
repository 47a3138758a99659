"""What all three processes know of a model: its sizes, and the width of each operator."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tllm.ops.mpc_infer.settings import Silu

MOST_TOKENS = 1024  # softmax leaves room for a sum of this many
WIDE = 16  # the baseline holds values up to 2^16, as float16 does

# Fraction bits. A matrix has those of its output, less those of its input.
RESIDUAL = 45
EMBEDDING = 18
NORMED = 29  # into the MLP and the head
ATTENTION = 13  # into attention, and its queries, keys, values and output
PROJECTED = 29  # out of the matrix that makes queries, keys and values
HIDDEN = 28  # of the MLP
ROTATION = 15

Count = Annotated[int, Field(ge=1, le=2**20)]
Range = Annotated[int, Field(ge=-WIDE, le=WIDE)]  # values lie within ±2^range
Shapes = dict[str, tuple[int, ...]]


class Public(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Layout(Public):
    depth: Annotated[int, Field(ge=1, le=256)]
    width: Count
    heads: Count
    shared_heads: Count  # of keys and values
    head_width: Count
    mlp_width: Count
    vocabulary: Count
    context: Annotated[int, Field(ge=2, le=MOST_TOKENS)]
    llama: bool  # rotary positions and a gated MLP; otherwise GPT-2's
    activation: Literal["gelu", "gelu_tanh", "silu"]
    epsilon: Annotated[float, Field(ge=0, le=1)]
    embedding_range: Range

    @property
    def matrices(self) -> Shapes:
        """[outputs, inputs] by name."""
        block = {
            "qkv": ((self.heads + 2 * self.shared_heads) * self.head_width, self.width),
            "out": (self.width, self.heads * self.head_width),
            "up": ((1 + self.llama) * self.mlp_width, self.width),
            "down": (self.width, self.mlp_width),
        }
        blocks = {f"{i}.{name}": shape for i in range(self.depth) for name, shape in block.items()}
        ends = {"embed": (self.width, self.vocabulary), "head": (self.vocabulary, self.width)}
        return {**blocks, **ends}


def fractions(matrix: str) -> tuple[int, int]:
    """Of a matrix's input and of its output."""
    return {
        "embed": (0, EMBEDDING),
        "qkv": (ATTENTION, PROJECTED),
        "out": (ATTENTION, RESIDUAL),
        "up": (NORMED, RESIDUAL),
        "down": (HIDDEN, RESIDUAL),
        "head": (NORMED, RESIDUAL),
    }[matrix.rpartition(".")[2]]


class NarrowNorm(Public):
    """SOAL's scale φ, as powers of two."""

    fraction: Annotated[int, Field(ge=-4, le=NORMED)]  # that the input keeps
    range: Range
    scale: Annotated[int, Field(ge=-40, le=40)]  # the sum of squares is below 2^scale


class Block(Public):
    """The defaults are the baseline."""

    attention_norm: NarrowNorm | None = None
    mlp_norm: NarrowNorm | None = None
    anchored: bool = False  # softmax subtracts the largest of four scores, not of all
    score_range: Annotated[int, Field(ge=6, le=WIDE)] = WIDE
    activation_range: Annotated[int, Field(ge=4, le=WIDE)] = WIDE


class Plan(Public):
    layout: Layout
    prefix: Annotated[list[int], Field(min_length=1, max_length=16)]
    blocks: list[Block]
    final_norm: NarrowNorm | None = None
    logit_range: Annotated[int, Field(ge=1, le=WIDE)] = WIDE
    exact: bool = False
    silu: Silu = "sigma"

    @model_validator(mode="after")
    def _whole(self) -> "Plan":
        if len(self.blocks) != self.layout.depth or self.layout.heads % self.layout.shared_heads:
            raise ValueError("the blocks or heads do not match the layout")
        if self.silu == "soal" and self.layout.activation != "silu":
            raise ValueError("the activation is not SiLU")
        return self

    @property
    def room(self) -> int:
        """For a prompt and its answer, in tokens."""
        return self.layout.context - len(self.prefix)

    def narrow(self) -> dict[str, list[bool]]:
        """Whether each operator, in order, takes SOAL's form."""
        norms = [n for block in self.blocks for n in (block.attention_norm, block.mlp_norm)]
        return {
            "norm": [norm is not None for norm in (*norms, self.final_norm)],
            "activation": [block.activation_range < WIDE for block in self.blocks],
            "softmax": [block.anchored for block in self.blocks],
        }


def without_prefix(tokens: list[int], prefix: list[int]) -> list[int]:
    """A prompt may begin with the start token, which the prefix already ends with."""
    return tokens[1:] if tokens[1:] and tokens[0] == prefix[-1] else tokens
