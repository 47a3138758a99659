"""The one generation routine: batched, with a KV cache and every sampling option explicit."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tllm.ops.core.devices import Backoff
from tllm.ops.core.model import Model
from tllm.ops.core.options import Sampling
from tllm.ops.core.packing import Tokens


def generate(
    model: Model,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    *,
    batch_size: int = 32,
    generator: torch.Generator | None = None,
) -> Iterator[list[int]]:
    """Yield each prompt's continuation, in order, without its end-of-text token."""
    backoff = Backoff()
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        for answers in backoff(lambda part: _continue(model, part, sampling, generator), batch):
            yield from answers


def end_tokens(model: Model) -> set[int]:
    """Every token that the model or its tokenizer treats as the end of an answer."""
    declared = model.net.generation_config.eos_token_id
    ends = declared if isinstance(declared, list) else [declared]
    return {token for token in [*ends, model.tokenizer.eos_token_id] if token is not None}


@torch.no_grad()
def _continue(
    model: Model, prompts: Sequence[Tokens], sampling: Sampling, generator: torch.Generator | None
) -> list[list[int]]:
    longest = max(map(len, prompts))
    tokens = torch.tensor([[0] * (longest - len(p)) + list(p) for p in prompts]).to(model.device)
    mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts]).to(tokens)
    ends = end_tokens(model) if sampling.stop_at_end else set()
    context = model.architecture.context
    room = [min(sampling.max_new_tokens, context - len(p)) for p in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    running = [row for row in range(len(prompts)) if room[row] > 0]
    cache = None
    while running:
        # Without explicit positions, left padding would shift learned position embeddings.
        positions = (mask.cumsum(1) - 1).clamp(0, context - 1)[:, -tokens.shape[1] :]
        output = model.net.base_model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=True,
        )
        cache = output.cache
        tokens = _choose(model.logits(output.last_hidden_state[:, -1]), sampling, generator)
        mask = torch.cat([mask, torch.ones_like(tokens)], 1)
        chosen = tokens[:, 0].tolist()
        running = [row for row in running if chosen[row] not in ends]
        for row in running:
            answers[row].append(chosen[row])
        running = [row for row in running if len(answers[row]) < room[row]]
    return answers


def _choose(logits: Tensor, sampling: Sampling, generator: torch.Generator | None) -> Tensor:
    if sampling.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    chances = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        ranked, order = chances.sort(-1, descending=True)
        ranked[ranked.cumsum(-1) - ranked >= sampling.top_p] = 0
        chances.scatter_(-1, order, ranked)
    # Inverting the distribution takes one random number a row; multinomial takes one a token.
    totals = chances.cumsum(-1)
    draws = (1 - torch.rand(len(totals), 1, generator=generator)).to(totals) * totals[:, -1:]
    return torch.searchsorted(totals, draws).clamp(max=totals.shape[1] - 1)
