"""A loaded language model, its parts, and what a check has shown of how it may be run."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.models.matmul import differentiable_linear

BANNED_LOGIT = -1e4  # finite, so that differences of log-probabilities are too


@dataclass
class Traits:
    """How a model behaves, as `probing` finds it. The defaults assume nothing."""

    # What the model does after its head: cap · tanh(scale · x / cap), with some tokens ruled out.
    scale: float = 1.0
    cap: float | None = None
    banned: tuple[int, ...] = ()
    streams_first: bool = False  # blocks give [streams, rows, tokens, d]
    batches: bool = False  # a row is not affected by other rows, or by padding after it
    reach: int = 0  # in longer rows a window, a chunk or rescaled positions come into play
    most_packed: int = 0  # nodes in a prefix tree; none if packing does not give stock's logits
    replays: bool = False  # a pass can begin at any block
    reader: Literal["batched", "cached", "uncached"] | None = None  # set when it first generates


@dataclass(frozen=True)
class Model:
    """A frozen transformers model in evaluation mode, and its tokenizer."""

    net: Any
    tokenizer: Any
    architecture: Architecture
    traits: Traits

    @property
    def device(self) -> torch.device:
        """Where inputs go."""
        return torch.device(next(self.net.get_input_embeddings().parameters()).device)

    @property
    def blocks(self) -> list[nn.Module]:
        return list(map(self.net.get_submodule, self.architecture.blocks))

    def block(self, layer: int) -> nn.Module:
        block: nn.Module = self.net.get_submodule(self.architecture.blocks[layer])
        return block

    def projection(self, layer: int) -> nn.Module:
        """The module through which the layer writes; see `Projection`."""
        module: nn.Module = self.net.get_submodule(self.architecture.mlp_output(layer))
        return module

    def matrix(self, layer: int) -> Tensor:
        """A writable [d, m] view of the projection's matrix, however it is stored."""
        weight = self.projection(layer).get_parameter("weight").data
        return weight.T if self.architecture.transposed else weight

    def logits(self, final: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Float32 logits for chosen final states, over the vocabulary or just `tokens`."""
        head, traits = self.net.get_output_embeddings(), self.traits
        final = final.to(head.weight)
        if tokens is None:
            logits = head(final)
        else:
            rows = tokens.to(final.device)
            bias = None if head.bias is None else head.bias[rows]
            logits = differentiable_linear(final, head.weight[rows], bias)
        found: Tensor = logits.float().to(self.device)
        if traits.scale != 1:
            found = found * traits.scale
        if traits.cap is not None:
            found = torch.tanh(found / traits.cap) * traits.cap
        if traits.banned:
            banned = torch.zeros(self.architecture.vocabulary, dtype=torch.bool)
            banned[list(traits.banned)] = True
            banned = banned if tokens is None else banned[tokens.cpu()]
            found = found.masked_fill(banned.to(found.device), BANNED_LOGIT)
        return found
