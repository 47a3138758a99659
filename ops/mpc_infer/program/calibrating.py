"""Find the outlier prefix, and measure each operator's inputs behind it."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

import torch

from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import Sampling
from tllm.ops.core.progress import log, progress
from tllm.ops.core.text.seed_prompts import REQUESTS, TEXT_STARTS
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.text.windows import Windows, windows
from tllm.ops.mpc_infer.program.calibration import BlockSizes, Calibration, NormSizes
from tllm.ops.mpc_infer.program.folding import Folded
from tllm.ops.mpc_infer.program.plan import without_prefix
from tllm.ops.mpc_infer.program.tracing import trace

_OUTLIER = 8  # times the median token's largest activation
_MOST_OUTLIERS = 3
_CORPUS_WINDOWS = 32
# Model-written seed prompts that lead away from prose.
_UNUSUAL = (
    "def parse(rows):\n    return {\n",
    "1, 1, 2, 3, 5, 8, 13, 21,",
    '<ul class="menu">\n\t<li>',
    "| id | price |\n|----|-------|\n| 7 | $4.50 |",
    "\n\nЖили-были люди",
    "今天的天气",
    " WHY IS NOBODY HERE?!",
    "... (and so on) --",
)


def _sampled(model: Model, encoder: Encoder, context: int, seed: int) -> Windows:
    log.info("Sampling text to calibrate on (cached afterwards).")
    seed_prompts = [encoder.ids(text) for text in (*TEXT_STARTS[::3], *_UNUSUAL)]
    if encoder.has_chat_template:
        seed_prompts += [
            encoder.chat([{"role": "user", "content": r}])[0].ids for r in REQUESTS[:6]
        ]
    seed_prompts = [prompt[: context // 2] for prompt in seed_prompts]
    sampling = Sampling(min(64, context // 2), temperature=1.0, stop_at_end=False)
    answers = generate(model, seed_prompts, sampling, generator=torch.Generator().manual_seed(seed))
    return [prompt + answer for prompt, answer in zip(seed_prompts, answers, strict=True)]


def _texts(model: Model, context: int, corpus: Sequence[str], seed: int) -> Windows:
    """Ordinary text, one window as long as the context, and random tokens that repeat."""
    encoder, seeded = Encoder(model.tokenizer), random.Random(seed)
    texts = list(islice(windows(corpus, encoder, context), _CORPUS_WINDOWS))
    texts += _sampled(model, encoder, context, seed)
    special = set(model.tokenizer.all_special_ids)
    joined = [token for text in texts for token in text if token not in special]
    ordinary = [token for token in range(len(model.tokenizer)) if token not in special]
    return [*texts, joined, *(seeded.choices(ordinary, k=48) * 2 for _ in range(2))]


def _behind(prefix: list[int], text: list[int], folded: Folded) -> list[int]:
    return (prefix + without_prefix(text, prefix))[: folded.layout.context]


def outliers(folded: Folded, texts: Windows, prefix: list[int]) -> Counter[int]:
    """How often each token after the prefix has an outlying activation."""
    found: Counter[int] = Counter()
    for text in texts:
        tokens = _behind(prefix, text, folded)
        sizes = trace(folded, tokens, len(prefix)).sizes
        peaks = torch.stack([size for name, size in sizes.items() if name.endswith(".peak")])
        outlying = (peaks > _OUTLIER * peaks.median(1, keepdim=True).values).any(0)
        found.update(tokens[at] for at in range(len(prefix), len(tokens)) if outlying[at])
    return found


def find_prefix(folded: Folded, texts: Windows, start: int) -> list[int]:
    """The start token, after each outlying token that takes half of the outliers away.

    A prefix changes the model's answers a little, so a token must earn its place.
    """
    prefix = [start]
    left = outliers(folded, texts, prefix)
    for token, _ in left.most_common(_MOST_OUTLIERS):
        fewer = outliers(folded, texts, [token, *prefix])
        if 2 * fewer.total() <= left.total() > 1:
            prefix, left = [token, *prefix], fewer
    return prefix


def _check_folding(model: Model, folded: Folded, tokens: list[int]) -> None:
    stock = model.net(torch.tensor([tokens])).logits[0].log_softmax(1)
    if (trace(folded, tokens).logits.log_softmax(1) - stock).abs().max() > 0.02:
        raise InputError("This model's config changes its layout in a way that mpc-infer lacks.")


@torch.no_grad()
def measure(
    model: Model, folded: Folded, weights: str, corpus: Sequence[str] = (), seed: int = 0
) -> Calibration:
    texts, tokenizer = _texts(model, folded.layout.context, corpus, seed), model.tokenizer
    _check_folding(model, folded, texts[0])
    starts = tokenizer.bos_token_id, tokenizer.eos_token_id, Encoder(tokenizer).ids("\n")[0]
    prefix = find_prefix(folded, texts[:8], next(token for token in starts if token is not None))
    seen = defaultdict(list)
    with progress("Calibrating", len(texts)) as advance:
        for text in texts:
            for name, size in trace(
                folded, _behind(prefix, text, folded), len(prefix)
            ).sizes.items():
                seen[name].append(size[len(prefix) :])
            advance(1)
    sizes = {name: torch.cat(parts) for name, parts in seen.items()}
    most = {name: float(size.max()) for name, size in sizes.items()}

    def norm(name: str) -> NormSizes:
        lowest = float(sizes[f"{name}.square"].min())
        return NormSizes(lowest=lowest, highest=most[f"{name}.square"], peak=most[f"{name}.peak"])

    blocks = [
        BlockSizes(
            attention_norm=norm(f"{i}.qkv"),
            mlp_norm=norm(f"{i}.up"),
            spread=most[f"{i}.spread"],
            shortfall=most[f"{i}.shortfall"],
            activation=most[f"{i}.activation"],
        )
        for i in range(folded.layout.depth)
    ]
    return Calibration(
        weights=weights,
        tokens=len(sizes["logits"]),
        prefix=prefix,
        blocks=blocks,
        final_norm=norm("head"),
        logit_spread=most["logits"],
    )
