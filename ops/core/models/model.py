"""A loaded language model, with its parts found through the architecture table."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.models.matmul import differentiable_linear


@dataclass(frozen=True)
class Model:
    """A frozen transformers model in evaluation mode, and its tokenizer."""

    net: Any
    tokenizer: Any
    architecture: Architecture

    @property
    def device(self) -> torch.device:
        """Where inputs go."""
        return torch.device(self.net.device)

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.net.get_submodule(self.architecture.family.blocks))

    def projection(self, layer: int) -> nn.Module:
        """The layer's MLP output module."""
        module: nn.Module = self.net.get_submodule(self.architecture.mlp_output(layer))
        return module

    def matrix(self, layer: int) -> Tensor:
        """A writable [d, m] view of the layer's MLP output matrix, however it is stored."""
        weight = self.projection(layer).get_parameter("weight").data
        return weight.T if self.architecture.family.transposed else weight

    @property
    def tail(self) -> list[nn.Module]:
        """The modules between the last residual sum and the head."""
        modules = dict(self.net.named_modules())
        return [modules[name] for name in self.architecture.tail if name in modules]

    def logits(self, final: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Float32 logits for chosen final states, over the vocabulary or just `tokens`."""
        head = self.net.get_output_embeddings()
        logits = final = final.to(head.weight)
        if names := self.architecture.family.mask_head:
            for name in names:
                logits = self.net.get_submodule(name)(logits)
            logits = logits if tokens is None else logits[..., tokens]
        elif tokens is None:
            logits = head(final)
        else:
            rows = tokens.to(final.device)
            bias = None if head.bias is None else head.bias[rows]
            logits = differentiable_linear(final, head.weight[rows], bias)
        logits = logits.float().to(self.device)
        cap = getattr(self.net.config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap
