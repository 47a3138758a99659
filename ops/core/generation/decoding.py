"""The one generation routine: batched, with a KV cache and every sampling option explicit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.models.forward import steered
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.options import Sampling
from tllm.ops.core.text.tokens import Encoder, common_length

_SPARE_TOKENS = 32
_USUAL_NUCLEUS = 256
_IDLE_SHARE = 0.25  # of a batch's rows; dropping them copies the cache, so it waits for this many

Steer = Callable[[Sequence[Tokens]], dict[int, Tensor]]  # prompts -> [prompts, d] by layer
# A form of the model, and its weight in a geometric mean of next-token distributions.
EnsembleMember = tuple[float, Callable[[], AbstractContextManager[None]]]
ALONE: Sequence[EnsembleMember] = ((1.0, nullcontext),)
Until = Callable[[Tokens, Tokens], bool]  # a prompt and its answer so far -> whether that is enough


def generate(
    model: Model,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    *,
    batch_size: int = 32,
    generator: torch.Generator | None = None,
    steer: Steer = lambda _: {},
    ensemble: Sequence[EnsembleMember] = ALONE,
    until: Until | None = None,
) -> Iterator[list[int]]:
    """Yield each prompt's continuation, in order, without its end-of-text token."""
    backoff = Backoff()

    def run(batch: Sequence[Tokens]) -> list[list[int]]:
        *_, answers = _steps(model, batch, sampling, generator, steer, ensemble, until)
        return answers

    for start in range(0, len(prompts), batch_size):
        for answers in backoff(run, prompts[start : start + batch_size]):
            yield from answers


def stream(
    model: Model, prompt: Tokens, sampling: Sampling, generator: torch.Generator | None = None
) -> Iterator[list[int]]:
    """Yield one prompt's continuation so far, after each token."""
    for (answer,) in _steps(model, [prompt], sampling, generator, lambda _: {}, ALONE, None):
        yield list(answer)


def end_tokens(model: Model) -> set[int]:
    """Every token that the model or its tokenizer treats as the end of an answer."""
    declared = model.net.generation_config.eos_token_id
    ends = declared if isinstance(declared, list) else [declared]
    encoder = Encoder(model.tokenizer)
    return {token for token in [*ends, *encoder.end, *encoder.turn_end] if token is not None}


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

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._buffers = ()


def _new_cache(model: Model) -> DynamicCache:
    cache = DynamicCache(config=model.net.config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:  # sliding windows bound their own size
            cache.layers[index] = _RoomyLayer()  # type: ignore[no-untyped-call]
    return cache


def _next_logits(model: Model, tokens: Tensor, mask: Tensor, cache: DynamicCache) -> Tensor:
    # Without explicit positions, left padding would shift learned position embeddings.
    positions = (mask.cumsum(1) - 1).clamp(0, model.architecture.context - 1)
    output = model.net.base_model(
        input_ids=tokens,
        attention_mask=mask,
        position_ids=positions[:, -tokens.shape[1] :],
        cache=cache,
        use_cache=True,
    )
    return model.logits(output.last_hidden_state[:, -1])


def _shared_start(prompts: Sequence[tuple[int, ...]], cache: DynamicCache) -> int:
    """How many tokens all prompts begin with, if those can be read once.

    Padding then follows them, which a sliding window would count as distance.
    """
    if len(prompts) < 2 or not all(isinstance(layer, _RoomyLayer) for layer in cache.layers):
        return 0
    return min(common_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)


@torch.no_grad()
def _steps(
    model: Model,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    generator: torch.Generator | None,
    steer: Steer,
    ensemble: Sequence[EnsembleMember],
    until: Until | None,
) -> Iterator[list[list[int]]]:
    """Yield the answers so far after each step."""
    ends = end_tokens(model) if sampling.stop_at_end else set()
    room = [min(sampling.max_new_tokens, model.architecture.context - len(p)) for p in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    rows = list(range(len(prompts)))  # those still in the batch
    running = [row for row in rows if room[row] > 0]
    # A prompt that is sampled several times is read once.
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    caches, shifts = [_new_cache(model) for _ in ensemble], steer(distinct)
    shared = 0 if shifts else _shared_start(distinct, caches[0])
    tokens = torch.tensor([distinct[0][:shared]], dtype=torch.long, device=model.device)
    mask = torch.ones_like(tokens)

    def keep(places: list[int]) -> None:
        nonlocal mask, shifts
        mask, shifts = mask[places], {layer: shift[places] for layer, shift in shifts.items()}
        for cache in caches:
            cache.batch_select_indices(torch.tensor(places))

    def next_logits() -> Tensor:
        parts = []
        for (weight, speaking), cache in zip(ensemble, caches, strict=True):
            with speaking(), steered(model, shifts):
                parts.append(_next_logits(model, tokens, mask, cache).mul_(weight))
        return sum(parts[1:], parts[0])

    if shared:
        next_logits()
        keep([0] * len(distinct))
    rests, longest = [p[shared:] for p in distinct], max(map(len, prompts)) - shared
    tokens = torch.tensor([[0] * (longest - len(p)) + list(p) for p in rests]).to(tokens)
    read = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in rests]).to(tokens)
    mask = torch.cat([mask.expand(len(rests), -1), read], 1)
    logits = next_logits()
    keep(copies := [distinct.index(tuple(prompt)) for prompt in prompts])
    logits = logits[copies]
    while True:
        if sampling.repetition_penalty != 1:
            _penalise(logits, [[*prompts[row], *answers[row]] for row in rows], sampling)
        # One number for each prompt, so that no answer depends on when the others end.
        draws = torch.rand(len(prompts), 1, generator=generator)[rows]
        chosen = dict(zip(rows, choose_tokens(logits, sampling, draws)[:, 0].tolist(), strict=True))
        running = [row for row in running if chosen[row] not in ends]
        for row in running:
            answers[row].append(chosen[row])
        running = [row for row in running if len(answers[row]) < room[row]]
        running = [row for row in running if not (until and until(prompts[row], answers[row]))]
        yield answers
        if not running:
            return
        if len(running) <= (1 - _IDLE_SHARE) * len(rows):
            keep([rows.index(row) for row in running])
            rows = running
        tokens = torch.tensor([[chosen[row]] for row in rows]).to(mask)
        mask = torch.cat([mask, torch.ones_like(tokens)], 1)
        logits = next_logits()


def _penalise(logits: Tensor, seen: Sequence[list[int]], sampling: Sampling) -> None:
    """CTRL's penalty on every token of the prompt and the answer so far."""
    for row, tokens in zip(logits, seen, strict=True):
        scores, penalty = row[tokens], sampling.repetition_penalty
        row[tokens] = torch.where(scores < 0, scores * penalty, scores / penalty)


def choose_tokens(logits: Tensor, sampling: Sampling, draws: Tensor) -> Tensor:
    """A token for each row, from its uniform draw."""
    if sampling.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    chances = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        chances = _nucleus(chances, sampling.top_p)
    # Inverting the distribution takes one random number a row; multinomial takes one a token.
    totals = chances.cumsum(-1)
    points = (1 - draws).to(totals) * totals[:, -1:]
    return torch.searchsorted(totals, points).clamp(max=totals.shape[1] - 1)


def _nucleus(chances: Tensor, top_p: float) -> Tensor:
    # The nucleus is usually small, and sorting a whole vocabulary costs as much as a small model.
    ranked, order = chances.topk(min(_USUAL_NUCLEUS, chances.shape[1]))
    if (ranked.sum(-1) < top_p).any():
        ranked, order = chances.sort(-1, descending=True)
    ranked[ranked.cumsum(-1) - ranked >= top_p] = 0
    return torch.zeros_like(chances).scatter_(-1, order, ranked)
