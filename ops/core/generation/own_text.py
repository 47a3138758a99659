"""Ordinary text as a model itself writes it, for holding the model to what it was."""

from collections.abc import Sequence
from itertools import cycle, islice

import torch

from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import Sampling
from tllm.ops.core.text.conversations import Turn
from tllm.ops.core.text.examples import Example, running_text
from tllm.ops.core.text.seed_prompts import REQUESTS, TEXT_STARTS
from tllm.ops.core.text.tokens import Encoder

_TOKENS, _AT_ONCE = 48, 128


def _continued(
    model: Model, prompts: Sequence[list[int]], count: int, seed: int, *, ends: bool
) -> list[tuple[list[int], list[int]]]:
    asked = [prompt[: model.architecture.context // 2] for prompt in islice(cycle(prompts), count)]
    sampling = Sampling(_TOKENS, temperature=1.0, stop_at_end=ends)
    seeded = torch.Generator().manual_seed(seed)
    answers = generate(model, asked, sampling, batch_size=min(count, _AT_ONCE), generator=seeded)
    return list(zip(asked, answers, strict=True))


def sampled_text(model: Model, count: int, seed: int) -> list[Example]:
    encoder = Encoder(model.tokenizer)
    prompts = [encoder.plain(text).ids for text in TEXT_STARTS]
    return [running_text(a + b) for a, b in _continued(model, prompts, count, seed, ends=False)]


def sampled_replies(model: Model, count: int, seed: int) -> list[Example]:
    """To everyday requests. Each is scored on the reply, and on the token that would end it."""
    encoder = Encoder(model.tokenizer)
    prompts = [
        (encoder.chat([Turn("user", x)])[0] if encoder.has_chat_template else encoder.plain(x)).ids
        for x in REQUESTS
    ]
    found = []
    for prompt, reply in _continued(model, prompts, count, seed, ends=True):
        tokens = [*prompt, *reply, 0][: model.architecture.context]
        found.append(Example(tokens, list(range(len(prompt), len(tokens)))))
    return found
