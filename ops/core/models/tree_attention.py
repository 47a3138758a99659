"""Attention over a prefix tree, which transformers' attention registry puts in a model's blocks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tllm.ops.core.checkpoints.structure import text_config
from tllm.ops.core.errors import RunError

_NAME = "tllm_packed"
KeyValues = dict[nn.Module, tuple[Tensor, Tensor]]  # two of [1, heads, T, head size] for each


@dataclass
class Sight:
    """Who attends to whom. Columns are the `past` nodes, then the queries themselves."""

    visible: Tensor  # [queries, columns]
    positions: Tensor  # [columns]
    past: KeyValues = field(default_factory=dict)
    record: KeyValues | None = None
    _masks: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        key = (window, like.device, like.dtype)
        if key not in self._masks:
            seen = self.visible
            if window is not None:
                seen = seen & (self.positions[-len(seen) :, None] - window < self.positions)
            self._masks[key] = like.new_zeros(seen.shape).masked_fill_(
                ~seen.to(like.device), -torch.inf
            )
        return self._masks[key]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    sight: Sight,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    others.pop("position_ids", None)
    if attention_mask is not None or any(isinstance(x, Tensor) for x in others.values()):
        raise RunError("This attention has a mask, a bias or sinks of its own.")
    if sight.record is not None:
        sight.record[module] = (key.contiguous(), value.contiguous())
    if sight.past:
        past_key, past_value = sight.past[module]
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    mask = sight.mask(sliding_window, query)
    if softcap is None:
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scaling, enable_gqa=key.shape[1] != query.shape[1]
        )
    else:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
        mixed = (torch.tanh(scores / softcap) * softcap + mask).softmax(-1) @ value
    return mixed.transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    saved = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, saved)


def tree_attention(net: Any) -> AbstractContextManager[None]:
    """In here, the model must be called with a `sight`."""
    return swapped(text_config(net), "_attn_implementation_internal", _NAME)


def same_attention(net: Any) -> AbstractContextManager[None]:
    """Brings back the attention that is in use now, as a checkpointed block needs."""
    config = text_config(net)
    return swapped(config, "_attn_implementation_internal", config._attn_implementation)
