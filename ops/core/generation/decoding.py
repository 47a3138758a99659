"""The one generation routine: batched, with a KV cache and every sampling option explicit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import methodcaller

import torch
from torch import Tensor

from tllm.ops.core.generation.readers import StepReader, new_reader, together
from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.models.forward import steered
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.options import Sampling
from tllm.ops.core.text.tokens import Encoder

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
        found: dict[int, list[int]] = {}
        for places in together(model, batch, sampling.max_new_tokens):
            group = [batch[place] for place in places]
            *_, answers = _steps(model, group, sampling, generator, steer, ensemble, until)
            found.update(zip(places, answers, strict=True))
        return [found[place] for place in range(len(batch))]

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
    shifts, longest = steer(distinct), max(map(len, prompts)) + sampling.max_new_tokens
    readers = [new_reader(model, longest, sharing=not shifts) for _ in ensemble]

    def keep(places: list[int]) -> None:
        nonlocal shifts
        shifts = {layer: shift[places] for layer, shift in shifts.items()}
        for reader in readers:
            reader.keep(places)

    def next_logits(read: Callable[[StepReader], Tensor]) -> Tensor:
        parts = []
        for (weight, speaking), reader in zip(ensemble, readers, strict=True):
            with speaking(), steered(model, shifts):
                parts.append(model.logits(read(reader)).mul_(weight))
        return sum(parts[1:], parts[0])

    logits = next_logits(methodcaller("start", distinct, sampling.max_new_tokens))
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
        logits = next_logits(methodcaller("advance", [chosen[row] for row in rows]))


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
