"""Ways to get a model's next logits while a text grows, and the check that chooses among them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicCompressedLayer, DynamicLayer
from transformers.generation.utils import ALL_CACHE_NAMES

from tllm.ops.core.checkpoints.structure import text_config
from tllm.ops.core.errors import RunError
from tllm.ops.core.models.forward import head_inputs
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.models.probing import (
    agree,
    holds,
    in_float32,
    probe_sequences,
    stock_precision,
    stock_states,
)
from tllm.ops.core.text.tokens import common_length

_SPARE_TOKENS = 32
_CHECKED_STEPS = 3


class StepReader(Protocol):
    def start(self, prompts: Sequence[Tokens], room: int) -> Tensor:
        """Final states [prompts, d] at the prompts' ends. At most `room` tokens will follow."""

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """The same, after one more token in each row."""

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows, which may repeat."""


class _RoomyLayer(DynamicLayer):
    """A cache layer with spare room. The stock one copies all it holds at every token."""

    _buffers: tuple[Tensor, ...] = ()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if self._buffers and end <= self._buffers[0].shape[2]:
            for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
                buffer[:, :, start:end] = states
        else:
            held = super().update(key_states, value_states)
            self._buffers = tuple(nn.functional.pad(x, (0, 0, 0, _SPARE_TOKENS)) for x in held)
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._buffers = ()


class _Batched:
    """Many rows at once, padded on the left. With `sharing`, a common beginning is read once."""

    def __init__(self, model: Model, sharing: bool) -> None:
        self._model, self._sharing = model, sharing and model.traits.most_packed > 0
        self._cache = DynamicCache(config=text_config(model.net))
        for index, layer in enumerate(self._cache.layers):
            if isinstance(layer, DynamicCompressedLayer):
                raise RunError("Padding would move what such a cache compresses.")
            if type(layer) is DynamicLayer:  # sliding windows bound their own size
                self._cache.layers[index] = _RoomyLayer()  # type: ignore[no-untyped-call]

    def _read(self, rows: Sequence[Tokens]) -> Tensor:
        longest, device = max(map(len, rows)), self._model.device
        tokens = torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows])
        real = [[0] * (longest - len(row)) + [1] * len(row) for row in rows]
        self._mask: Tensor = torch.cat([self._mask, torch.tensor(real, device=device)], 1)
        # Without explicit positions, left padding would shift learned position embeddings.
        positions = (self._mask.cumsum(1) - 1).clamp(0, self._model.architecture.context - 1)
        inputs = {"attention_mask": self._mask, "position_ids": positions[:, -longest:]}
        found = head_inputs(
            self._model, input_ids=tokens, **inputs, cache=self._cache, use_cache=True
        )
        return found[:, -1]

    def start(self, prompts: Sequence[Tokens], room: int) -> Tensor:
        rows, shared = list(map(tuple, prompts)), 0
        # Padding then follows the shared tokens, which a window would count as distance.
        within = max(map(len, rows)) + room <= self._model.traits.reach
        unlimited = self._model.traits.reach == self._model.architecture.context
        if self._sharing and len(rows) > 1 and (within or unlimited):
            shared = min(common_length(min(rows), max(rows)), min(map(len, rows)) - 1)
        empty = torch.zeros(1 if shared else len(rows), 0, dtype=torch.long)
        self._mask = empty.to(self._model.device)
        if shared:
            self._read([rows[0][:shared]])
            self.keep([0] * len(rows))
        return self._read([row[shared:] for row in rows])

    def advance(self, tokens: Sequence[int]) -> Tensor:
        return self._read([[token] for token in tokens])

    def keep(self, rows: list[int]) -> None:
        if rows != list(range(len(self._mask))):
            self._mask = self._mask[rows]
            self._cache.reorder_cache(torch.tensor(rows))  # type: ignore[arg-type]


class _Unpadded:
    """Rows of one length, with the cache that the model makes for itself, or with none."""

    def __init__(self, model: Model, cached: bool) -> None:
        self._model, self._cached, self._rescaled = model, cached, rescaled_after(model)
        self._cache: dict[str, Any] = {}

    def start(self, prompts: Sequence[Tokens], room: int) -> Tensor:
        self._tokens = torch.tensor(prompts, device=self._model.device)
        return self._read()

    def advance(self, tokens: Sequence[int]) -> Tensor:
        if self._tokens.shape[1] == self._rescaled:  # every cached key now has other positions
            self._cache = {}
        self._tokens = torch.cat([self._tokens, self._tokens.new_tensor(tokens)[:, None]], 1)
        return self._read()

    def _read(self) -> Tensor:
        ids = self._tokens[:, -1:] if self._cache else self._tokens
        if not self._cached:
            return head_inputs(self._model, input_ids=ids)[:, -1]
        found = []

        def keep_last(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            found.append(inputs[0][:, -1])
            return inputs[0][:, :0]  # the pass must end, to give its cache, but needs no logits

        with self._model.net.get_output_embeddings().register_forward_pre_hook(keep_last):
            output = self._model.net(input_ids=ids, use_cache=True, **self._cache)
        name = next(name for name in ALL_CACHE_NAMES if name in output)
        self._cache = {name: output[name]}
        return found[0]

    def keep(self, rows: list[int]) -> None:
        if rows != list(range(len(self._tokens))):  # not every cache can be reordered
            self._tokens, self._cache = self._tokens[rows], {}


def rescaled_after(model: Model) -> int | None:
    """LongRoPE gives every row of a batch other positions once one is longer than this."""
    rope = getattr(text_config(model.net), "rope_parameters", None) or {}
    kinds = (kind for kind in (rope, *rope.values()) if isinstance(kind, dict))
    long = (kind for kind in kinds if kind.get("rope_type") == "longrope")
    return next((kind["original_max_position_embeddings"] for kind in long), None)


def together(model: Model, prompts: Sequence[Tokens], room: int) -> list[list[int]]:
    """The places of the prompts, in groups that one reader can take."""
    if _takes_padding(model, max(map(len, prompts)) + room):
        return [list(range(len(prompts)))]
    groups: dict[int, list[int]] = {}
    for place, prompt in enumerate(prompts):
        groups.setdefault(len(prompt) if model.traits.batches else place, []).append(place)
    return list(groups.values())


def _takes_padding(model: Model, longest: int) -> bool:
    if model.traits.reader is None:
        texts = probe_sequences(model)
        with in_float32(model):
            batched = holds(lambda: _agrees(model, _Batched(model, True), texts, torch.float32))
        if batched and model.traits.batches:
            model.traits.reader = "batched"
        else:
            alike = [text[: len(texts[1])] for text in texts[: 1 + model.traits.batches]]
            cached = holds(
                partial(_agrees, model, _Unpadded(model, True), alike, stock_precision(model))
            )
            model.traits.reader = "cached" if cached else "uncached"
    return model.traits.reader == "batched" and longest <= (rescaled_after(model) or longest)


def new_reader(model: Model, longest: int, *, sharing: bool) -> StepReader:
    if _takes_padding(model, longest):
        return _Batched(model, sharing)
    return _Unpadded(model, model.traits.reader != "uncached")


@torch.no_grad()
def _agrees(model: Model, reader: StepReader, texts: list[list[int]], dtype: torch.dtype) -> bool:
    """Whether it gives what stock passes over the whole texts do, also once rows are reordered."""
    steps = [reader.start([text[:-_CHECKED_STEPS] for text in texts], _CHECKED_STEPS).flip(0)]
    reader.keep(list(reversed(range(len(texts)))))
    texts = texts[::-1]
    steps += [reader.advance([text[at] for text in texts]) for at in range(-_CHECKED_STEPS, 0)]
    expected = [states[-len(steps) :] for states in stock_states(model, texts)]
    return agree(torch.stack(steps, 1).unbind(), expected, dtype)
