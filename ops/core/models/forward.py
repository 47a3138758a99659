"""Run a model over a `Pack`, whole or in part, and read or change it node by node.

The stock forward pass runs, on the pack's sequences as padded rows. Where `probing` has shown that
it gives the same logits, a small pack runs as one prefix tree instead, which is faster.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Pack, PaddedRows, as_rows
from tllm.ops.core.models.tree_attention import Sight, same_attention, swapped, tree_attention

_ONE_PASS_NODES = 2048  # a dense mask grows with their square, and stock attention needs none
# The rows of the pass that is running. With none, the pass's tokens are the nodes themselves.
_ROWS: ContextVar[PaddedRows | None] = ContextVar("rows", default=None)


class _Stop(Exception):
    """Ends a forward pass once everything wanted has been seen."""


class _AtHead(Exception):
    """Ends it before the head, so that logits are computed only where they are wanted."""


def head_inputs(model: Model, **inputs: Any) -> Tensor:
    """The model's own forward pass, up to what its head reads: [rows, tokens, d]."""
    found = []

    def stop(_: nn.Module, given: tuple[Tensor]) -> None:
        found.append(given[0])
        raise _AtHead

    placed = {k: x.to(model.device) if isinstance(x, Tensor) else x for k, x in inputs.items()}
    with model.net.get_output_embeddings().register_forward_pre_hook(stop), suppress(_AtHead):
        model.net(**{"use_cache": False} | placed)
    return found.pop()


def tree_states(model: Model, tokens: Tensor, sight: Sight) -> Tensor:
    """Final states [len(tokens), d] of tokens that attend as `sight` says."""
    positions = sight.positions[None, -len(tokens) :]
    with tree_attention(model.net):
        return head_inputs(model, input_ids=tokens[None], position_ids=positions, sight=sight)[0]


def runs_packed(model: Model, pack: Pack, most: int = _ONE_PASS_NODES) -> bool:
    small = len(pack.tokens) <= min(most, model.traits.most_packed)
    return small and max(map(len, pack.paths)) <= model.traits.reach


def final_states(model: Model, pack: Pack) -> Tensor:
    """What the output head reads, at every node: [T, d]."""
    if runs_packed(model, pack):
        return tree_states(model, pack.tokens, Sight(pack.visible, pack.positions))
    return _stock_states(model, pack, None)


def _stock_states(model: Model, pack: Pack, nodes: Tensor | None) -> Tensor:
    """With `nodes`, only those are read or shifted, numbered in that order."""
    final, stopped = None, False
    # FSDP needs each rank to make as many passes as the others.
    whole = any(hasattr(block, "reshard") for block in model.blocks[:1])
    for rows in as_rows(pack, nodes, model.traits.reach if model.traits.batches else 0, whole):
        outer = _ROWS.set(rows)
        try:
            # Padding comes last, where no earlier token sees it, so it needs no mask.
            final = _by_node(head_inputs(model, input_ids=rows.tokens), final)
        except _Stop:
            stopped = True
        finally:
            _ROWS.reset(outer)
    if stopped or final is None:
        raise _Stop
    return final


def _by_node(values: Tensor, so_far: Tensor | None) -> Tensor:
    """[..., n] at the running pass's tokens, as [T, n] with what its earlier passes gave."""
    values, rows = values.flatten(0, -2), _ROWS.get()
    if rows is None:
        return values
    if so_far is None or rows.is_first:
        so_far = values.new_zeros(rows.count, values.shape[1])
    return so_far.index_copy(0, rows.new_nodes.to(values.device), values[rows.new_places])


def _streams(model: Model, output: Any) -> Tensor:
    """A block's output as [rows, tokens, streams, d]. Most models have one residual stream."""
    state: Tensor = output if isinstance(output, Tensor) else output[0]
    if model.traits.streams_first:
        return state.movedim(0, 2)
    return state.reshape(*state.shape[:2], -1, model.architecture.width)


@dataclass
class Trace:
    """Activations by layer, one row per node."""

    keys: dict[int, Tensor] = field(default_factory=dict)  # the projection's input, [T, m]
    values: dict[int, Tensor] = field(default_factory=dict)  # its output, [T, d]
    states: dict[int, Tensor] = field(default_factory=dict)  # the block's output, [T, d]


@contextmanager
def tracing(
    model: Model, layers: Sequence[int], *, stop: bool = False, projections: bool = True
) -> Iterator[Trace]:
    """Record the layers during a forward pass; with `stop`, end it after the last of them."""
    found = Trace()

    def at_projection(layer: int, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        found.keys[layer] = _by_node(inputs[0], found.keys.get(layer))
        found.values[layer] = _by_node(output, found.values.get(layer))

    def at_block(layer: int, _: nn.Module, inputs: Any, output: Any) -> None:
        streams = _streams(model, output)
        state = streams[:, :, 0] if streams.shape[2] == 1 else streams.mean(2)
        found.states[layer] = _by_node(state, found.states.get(layer))
        if stop and layer == max(layers):
            raise _Stop

    with ExitStack() as stack, suppress(_Stop):
        for layer in layers:
            if projections:
                hook = partial(at_projection, layer)
                stack.enter_context(model.projection(layer).register_forward_hook(hook))
            stack.enter_context(model.block(layer).register_forward_hook(partial(at_block, layer)))
        yield found


@torch.no_grad()
def trace(model: Model, pack: Pack, layers: Sequence[int], *, projections: bool = True) -> Trace:
    """Run only as deep as the last of the layers."""
    with tracing(model, layers, stop=True, projections=projections) as found:
        final_states(model, pack)
    return found


@contextmanager
def recording(modules: Sequence[nn.Module], *, stop: bool = False) -> Iterator[dict[int, Tensor]]:
    """What each module reads, [T, n], by its place in the list. `stop` ends a pass at the last."""
    found: dict[int, Tensor] = {}

    def record(index: int, _: nn.Module, inputs: tuple[Tensor]) -> None:
        found[index] = _by_node(inputs[0], found.get(index))
        if stop and index == len(modules) - 1:
            raise _Stop

    with ExitStack() as stack, suppress(_Stop):
        for index, module in enumerate(modules):
            stack.enter_context(module.register_forward_pre_hook(partial(record, index)))
        yield found


@torch.no_grad()
def mlp_inputs(model: Model, pack: Pack, layers: Sequence[int]) -> dict[int, Tensor]:
    """What each layer's MLP reads, [T, d] in float32. Runs no deeper than that."""
    names = [model.architecture.mlp_inputs(layer)[0] for layer in sorted(layers)]
    with recording(list(map(model.net.get_submodule, names)), stop=True) as found:
        final_states(model, pack)
    return {layer: found[at].float().to(model.device) for at, layer in enumerate(sorted(layers))}


@contextmanager
def shifting(model: Model, shifts: Mapping[int, Tensor]) -> Iterator[None]:
    """Add [T, d] to the output of each named layer's projection."""

    def add(shift: Tensor, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if rows := _ROWS.get():
            shift = nn.functional.pad(shift, (0, 0, 0, 1))[rows.nodes]
        return output + shift.to(output).view_as(output)

    with ExitStack() as stack:
        for layer, shift in shifts.items():
            stack.enter_context(model.projection(layer).register_forward_hook(partial(add, shift)))
        yield


@contextmanager
def steered(model: Model, shifts: Mapping[int, Tensor]) -> Iterator[None]:
    """Add [d], or [rows, d], to every position of each named block's output."""

    def add(shift: Tensor, _: nn.Module, inputs: Any, output: Any) -> Any:
        streams = _streams(model, output)
        moved = streams + shift.to(streams)[..., None, None, :]
        moved = moved.movedim(2, 0) if model.traits.streams_first else moved
        if isinstance(output, Tensor):
            return moved.reshape(output.shape)
        return moved.reshape(output[0].shape), *output[1:]

    with ExitStack() as stack:
        for layer, shift in shifts.items():
            stack.enter_context(model.block(layer).register_forward_hook(partial(add, shift)))
        yield


def final_states_after(model: Model, pack: Pack, layer: int, states: Tensor) -> Tensor:
    """As `final_states`, given block `layer`'s output [T, d], which may spare those up to it."""
    spared = layer + 1 if model.traits.replays and runs_packed(model, pack) else 0
    with _skipping(model.blocks[:spared], states[None]):
        return final_states(model, pack)


@contextmanager
def _skipping(blocks: Sequence[nn.Module], output: Tensor) -> Iterator[None]:
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(swapped(block, "forward", lambda *_, **__: output))
        yield


class Replay:
    """One recorded pass, from which some nodes can be run again from block `start` up.

    If `reuses`, the blocks below `start` and the attention keys and values of all other nodes are
    reused. Otherwise the nodes' sequences run again whole.
    """

    def __init__(self, model: Model, pack: Pack, start: int) -> None:
        self._model, self._pack, self._start = model, pack, start
        self.reuses = model.traits.replays and runs_packed(model, pack, len(pack.tokens))
        with torch.no_grad():
            self.final = self._record() if self.reuses else final_states(model, pack)

    def _record(self) -> Tensor:
        model, pack, start = self._model, self._pack, self._start
        sight = Sight(pack.visible, pack.positions, record={})
        with recording([model.block(start)]) as entering:
            final = tree_states(model, pack.tokens, sight)
        later = {module for block in model.blocks[start:] for module in block.modules()}
        self._entering = entering[0][None]
        self._past = {key: pair for key, pair in (sight.record or {}).items() if key in later}
        return final

    def __call__(self, nodes: Tensor, unseen: Sequence[int] = ()) -> Tensor:
        """Final states [len(nodes), d] of the nodes, under whatever hooks are now in place.

        If `reuses`, they do not attend to the `unseen` nodes.
        """
        pack = self._pack
        if not self.reuses:
            return _stock_states(self._model, pack, nodes)
        seen = pack.visible[nodes].any(0)
        seen[[*nodes.tolist(), *unseen]] = False
        ancestors = seen.nonzero()[:, 0]
        columns = torch.cat([ancestors, nodes])
        past = {key: (k[:, :, ancestors], v[:, :, ancestors]) for key, (k, v) in self._past.items()}
        sight = Sight(pack.visible[nodes][:, columns], pack.positions[columns], past)
        with _skipping(self._model.blocks[: self._start], self._entering[:, nodes]):
            return tree_states(self._model, pack.tokens[nodes], sight)


def checkpoint_blocks(model: Model) -> None:
    """From now on, blocks run again in the backward pass, in place of keeping their activations."""

    def run(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        contexts = (nullcontext(), same_attention(model.net))
        work = partial(forward, **named)
        return checkpoint(work, *arguments, use_reentrant=False, context_fn=lambda: contexts)

    for block in model.blocks:
        block.forward = partial(run, block.forward)
