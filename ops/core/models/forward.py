"""Run a stock model's own blocks over a `Pack`, whole or in part.

Only attention is replaced, through transformers' attention registry, so every family in the
architecture table works with no code of its own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Pack

_ATTENTION = "tllm_packed"
KeyValues = dict[int, tuple[Tensor, Tensor]]  # layer -> two of [1, heads, T, head size]


@dataclass
class _Layout:
    """Who attends to whom. Columns are the `past` nodes, then the queries themselves."""

    visible: Tensor  # [queries, columns]
    distance: Tensor  # [queries, columns], in positions
    past: KeyValues = field(default_factory=dict)
    record: KeyValues | None = None
    _masks: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        key = (window, like.device, like.dtype)
        if key not in self._masks:
            seen = self.visible if window is None else self.visible & (self.distance < window)
            self._masks[key] = torch.where(seen, 0.0, -torch.inf).to(like)
        return self._masks[key]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: _Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if layout.record is not None:
        layout.record[module.layer_idx] = (key.contiguous(), value.contiguous())
    if layout.past:
        past_key, past_value = layout.past[module.layer_idx]
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    mask = layout.mask(sliding_window, query)
    if softcap is None:
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scaling, enable_gqa=key.shape[1] != query.shape[1]
        )
    else:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
        mixed = (torch.tanh(scores / softcap) * softcap + mask).softmax(-1) @ value
    return mixed.transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attend)


@contextmanager
def _swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    saved = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, saved)


def packed_attention(model: Model) -> AbstractContextManager[None]:
    """Needed around a backward pass that runs checkpointed blocks again."""
    return _swapped(model.net.config, "_attn_implementation", _ATTENTION)


def _call(model: Model, tokens: Tensor, positions: Tensor, layout: _Layout) -> Tensor:
    with packed_attention(model):
        output = model.net.base_model(
            input_ids=tokens[None].to(model.device),
            position_ids=positions[None].to(model.device),
            use_cache=False,
            layout=layout,
        )
    final: Tensor = output.last_hidden_state[0]
    return final


def _whole(pack: Pack) -> _Layout:
    return _Layout(pack.visible, pack.positions[:, None] - pack.positions)


def final_states(model: Model, pack: Pack) -> Tensor:
    """What the output head reads, at every node: [T, d]."""
    return _call(model, pack.tokens, pack.positions, _whole(pack))


class _Stop(Exception):
    """Ends a forward pass once everything wanted has been seen."""


@dataclass
class Trace:
    """Activations by layer, one row per node."""

    keys: dict[int, Tensor] = field(default_factory=dict)  # the MLP output matrix's input, [T, m]
    values: dict[int, Tensor] = field(default_factory=dict)  # its output, [T, d]
    states: dict[int, Tensor] = field(default_factory=dict)  # the block's output, [T, d]


@contextmanager
def tracing(model: Model, layers: Sequence[int], *, stop: bool = False) -> Iterator[Trace]:
    """Record the layers during a forward pass; with `stop`, end it after the last of them."""
    found = Trace()

    def at_projection(layer: int) -> Callable[..., None]:
        def hook(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            found.keys[layer] = inputs[0].flatten(0, -2)
            found.values[layer] = output.flatten(0, -2)

        return hook

    def at_block(layer: int) -> Callable[..., None]:
        def hook(_: nn.Module, inputs: Any, output: Tensor) -> None:
            found.states[layer] = output[0]
            if stop and layer == max(layers):
                raise _Stop

        return hook

    with ExitStack() as stack, suppress(_Stop):
        for layer in layers:
            stack.enter_context(model.projection(layer).register_forward_hook(at_projection(layer)))
            stack.enter_context(model.blocks[layer].register_forward_hook(at_block(layer)))
        yield found


@torch.no_grad()
def trace(model: Model, pack: Pack, layers: Sequence[int]) -> Trace:
    """Run only as deep as the last of the layers."""
    with tracing(model, layers, stop=True) as found:
        final_states(model, pack)
    return found


@torch.no_grad()
def mlp_inputs(model: Model, pack: Pack, layers: Sequence[int]) -> dict[int, Tensor]:
    """What each layer's MLP reads, [T, d] in float32 on the CPU. Runs no deeper than that."""
    found = {}

    def record(layer: int, _: nn.Module, inputs: tuple[Tensor]) -> None:
        found[layer] = inputs[0].flatten(0, -2).float().cpu()
        if layer == max(layers):
            raise _Stop

    with ExitStack() as stack, suppress(_Stop):
        for layer in layers:
            reader = model.net.get_submodule(model.architecture.mlp_inputs(layer)[0])
            stack.enter_context(reader.register_forward_pre_hook(partial(record, layer)))
        final_states(model, pack)
    return found


@contextmanager
def shifting(model: Model, shifts: Mapping[int, Tensor]) -> Iterator[None]:
    """Add [T, d] to the output of each named layer's MLP output matrix."""

    def add(shift: Tensor) -> Callable[..., Tensor]:
        return lambda _, inputs, output: output + shift.to(output).view_as(output)

    with ExitStack() as stack:
        for layer, shift in shifts.items():
            stack.enter_context(model.projection(layer).register_forward_hook(add(shift)))
        yield


def final_states_after(model: Model, pack: Pack, layer: int, states: Tensor) -> Tensor:
    """As `final_states`, given block `layer`'s output [T, d]. The blocks up to it are skipped."""
    with _skipping(model.blocks[: layer + 1], states[None]):
        return final_states(model, pack)


@contextmanager
def _skipping(blocks: Sequence[nn.Module], output: Tensor) -> Iterator[None]:
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(_swapped(block, "forward", lambda *_, **__: output))
        yield


class Replay:
    """One recorded pass, from which some nodes can be run again from block `start` up.

    The blocks below `start`, and the attention keys and values of all other nodes, are reused.
    """

    def __init__(self, model: Model, pack: Pack, start: int) -> None:
        self._model, self._pack, self._start = model, pack, start
        layout = _whole(pack)
        layout.record = {}
        entering: list[Tensor] = []
        hook = model.blocks[start].register_forward_pre_hook(lambda _, x: entering.append(x[0]))
        with torch.no_grad(), hook:
            self.final = _call(model, pack.tokens, pack.positions, layout)
        self._entering = entering[0]
        self._past = {layer: pair for layer, pair in layout.record.items() if layer >= start}

    def __call__(self, nodes: Tensor, unseen: Sequence[int] = ()) -> Tensor:
        """Final states [len(nodes), d] of the nodes, under whatever hooks are now in place.

        They do not attend to the `unseen` nodes.
        """
        pack = self._pack
        seen = pack.visible[nodes].any(0)
        seen[[*nodes.tolist(), *unseen]] = False
        ancestors = seen.nonzero()[:, 0]
        columns = torch.cat([ancestors, nodes])
        layout = _Layout(
            pack.visible[nodes][:, columns],
            pack.positions[nodes, None] - pack.positions[columns],
            {
                layer: (k[:, :, ancestors], v[:, :, ancestors])
                for layer, (k, v) in self._past.items()
            },
        )
        with _skipping(self._model.blocks[: self._start], self._entering[:, nodes]):
            return _call(self._model, pack.tokens[nodes], pack.positions[nodes], layout)


@contextmanager
def steered(model: Model, shifts: Mapping[int, Tensor]) -> Iterator[None]:
    """Add [d], or [rows, d], to every position of each named block's output."""

    def add(shift: Tensor) -> Callable[..., Tensor]:
        return lambda _, inputs, output: output + shift.to(output).unsqueeze(-2)

    with ExitStack() as stack:
        for layer, shift in shifts.items():
            stack.enter_context(model.blocks[layer].register_forward_hook(add(shift)))
        yield
