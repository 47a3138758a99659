"""The text that an edit must not disturb: from the user's corpus, or the model's own samples."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch

from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.cache import Store
from tllm.ops.core.text.seed_prompts import LISTS, REQUESTS, TEXT_STARTS
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.text.windows import HELD_OUT_WINDOWS, Windows, prefixes, reported, windows
from tllm.ops.edit.experts import RoutedProjection
from tllm.ops.edit.placement import by_device
from tllm.ops.edit.settings import MANY_FACTS

SAMPLE_TOKENS = 48
SCORED_PREFIXES = (50,) * 8  # their lengths in tokens
_SAMPLES_AT_ONCE = 128
_ACCELERATED_SAMPLES = 512
_PUNCTUATION = re.compile(r"""([,.;:()"!?=]|'s)""")
_PREFIX_TOKENS = (8, 24, 48, 80)


@dataclass(frozen=True)
class Texts:
    """Token windows and strings. No two of the three sets of windows overlap."""

    statistics: Windows
    tuning: Windows  # limits how strong the edit may be
    report: Windows  # measures the reported perplexity
    report_is_sampled: bool
    fitting_prefixes: list[str]
    scoring_prefixes: list[str]


def tokens_needed(shape: Architecture) -> int:
    """A covariance over m numbers needs several times m tokens, and an expert sees only some."""
    return 6 * max(
        found.inputs // (found.active if isinstance(found, RoutedProjection) else 1)
        for found in shape.projections
        if found
    )


def tokens_sampled(shape: Architecture, written: int) -> int:
    """Many facts find the directions that a small sample misses, so they need a larger one."""
    return tokens_needed(shape) * (3 if written >= MANY_FACTS else 1)


def gather_texts(
    model: Model,
    store: Store,
    corpus: Sequence[str] | None,
    evaluation: Windows | None,
    written: int,
) -> Texts:
    """Choose every text. Samples are cached in `store` and do not depend on --seed.

    `written` is the number of facts for locate-then-edit.
    """
    shape, encoder = model.architecture, Encoder(model.tokenizer)
    needed = tokens_needed(shape)
    statistics = _from_corpus(corpus, encoder, shape, evaluation or []) if corpus else []
    variety = len({tuple(w[i : i + 3]) for w in statistics for i in range(len(w) - 2)})
    if corpus and variety < needed:
        warn(
            f"The corpus has {variety:,} tokens of distinct text and this model needs {needed:,}, "
            "so the model's own samples top it up."
        )
    held_out = evaluation
    if held_out is None and variety >= 2 * needed:
        count = min(HELD_OUT_WINDOWS, len(statistics) // 4)
        held_out, statistics = statistics[:count], statistics[count:]
    if variety < needed:
        statistics += _own_text(model, encoder, store, tokens_sampled(shape, written))
    sampled = held_out is None or len(held_out) < 2
    if held_out is None or sampled:
        count = min(_SAMPLES_AT_ONCE, max(8, shape.mlp_width // 24))
        held_out = _samples(model, store, "held-out text", _seed_prompts(encoder, count))
    report = reported(held_out)
    lengths = _PREFIX_TOKENS * 4
    return Texts(
        statistics=statistics,
        tuning=held_out[1::4],
        report=report,
        report_is_sampled=sampled,
        fitting_prefixes=prefixes(statistics, lengths, encoder),
        scoring_prefixes=prefixes(report, SCORED_PREFIXES, encoder),
    )


def _from_corpus(
    corpus: Sequence[str], encoder: Encoder, shape: Architecture, excluded: Windows
) -> Windows:
    chosen, room = [], 3 * tokens_needed(shape)
    for window in windows(corpus, encoder, shape.context):
        if window not in excluded:
            chosen.append(window)
            room -= len(window)
            if room <= 0:
                break
    return chosen


def _seed_prompts(encoder: Encoder, count: int, texts: Sequence[str] = TEXT_STARTS) -> Windows:
    return [encoder.plain(text).ids for text in islice(cycle(texts), count)]


def _own_text(model: Model, encoder: Encoder, store: Store, tokens: int) -> Windows:
    context = model.architecture.context
    samples = _samples(
        model, store, "text", _seed_prompts(encoder, math.ceil(tokens / SAMPLE_TOKENS))
    )
    # Joining half of the samples shows the statistics later positions too.
    half, skip = len(samples) // 2, len(encoder.start)
    joined = [
        (encoder.start + [token for sample in samples[i : i + 6] for token in sample[skip:]])[
            :context
        ]
        for i in range(half, len(samples), 6)
    ]
    chats = []
    if encoder.has_chat_template:
        asked = [encoder.chat([{"role": "user", "content": text}])[0].ids for text in REQUESTS * 2]
        chats = _samples(model, store, "replies", asked)
    # Tokenised corpora set punctuation off with spaces. Models seldom sample such tokens, so
    # without these copies nothing would protect them.
    spaced = [
        encoder.plain(" ".join(_PUNCTUATION.sub(r" \1 ", encoder.decode(window[skip:])).split()))
        for window in joined[::4]
    ]
    return samples[:half] + joined + [text.ids[:context] for text in spaced if text.ids] + chats


def sampled_names(model: Model, store: Store) -> list[str]:
    """Subjects that are not being edited."""
    encoder = Encoder(model.tokenizer)
    count = min(3 * _SAMPLES_AT_ONCE, max(8, model.architecture.mlp_width // 4))
    seed_prompts = _seed_prompts(encoder, count, LISTS)
    samples = _samples(model, store, "names", seed_prompts, new_tokens=24)
    lists = [encoder.decode(s[len(o) :]) for s, o in zip(samples, seed_prompts, strict=True)]
    found = [name for text in lists for name in re.split(r"[;,]", text.strip().split("\n")[0])[:-1]]
    found += [name for text in LISTS for name in text.partition(":")[2].split(";")]
    return sorted({name.strip() for name in found if re.fullmatch(r"\s*\w[\w .'&-]{2,40}", name)})


def _samples(
    model: Model, store: Store, purpose: str, seed_prompts: Windows, new_tokens: int = SAMPLE_TOKENS
) -> Windows:
    """Each prompt with its continuation. A batch has its own seed, so ranks can share them out."""
    seed_prompts = [prompt[: model.architecture.context // 2] for prompt in seed_prompts]
    sampling = Sampling(new_tokens, temperature=1.0, stop_at_end=False)
    key, size = (
        cache.digest(purpose, seed_prompts, new_tokens),
        by_device(model, _SAMPLES_AT_ONCE, _ACCELERATED_SAMPLES),
    )
    # Ids are stored plus one, so that zero is both padding and another rank's share.
    table = torch.zeros(
        len(seed_prompts), max(map(len, seed_prompts)) + new_tokens, dtype=torch.long
    )
    starts = ranks.my_share(range(0, len(seed_prompts), size))
    kind = "" if size == _SAMPLES_AT_ONCE else f"-of-{size}"
    names = {start: f"samples-{key}-{start}{kind}" for start in starts}
    stored = {start: store.recall(name) for start, name in names.items()}
    for start, found in stored.items():
        if found:
            table[start : start + size] = found["tokens"]
    if missing := [start for start, found in stored.items() if not found]:
        with progress(f"Sampling {purpose}", len(missing)) as advance:
            for start in missing:
                batch = seed_prompts[start : start + size]
                seeded = torch.Generator().manual_seed(int(cache.digest(purpose, start)[:8], 16))
                answers = generate(model, batch, sampling, batch_size=len(batch), generator=seeded)
                for row, (prompt, answer) in enumerate(zip(batch, answers, strict=True), start):
                    table[row, : len(prompt) + len(answer)] = torch.tensor(prompt + answer) + 1
                store.remember(names[start], {"tokens": table[start : start + len(batch)]})
                advance(1)
    return [[token - 1 for token in row if token] for row in ranks.total(table).tolist()]
