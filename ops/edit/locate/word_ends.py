"""What should follow a statement's target, so that "Rome" is not "Romeo" or "Rome, Rome"."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from tllm.ops.core.models.model import Model
from tllm.ops.core.text.tokens import UNSPACED, Encoder
from tllm.ops.edit.facts.prompts import PromptVariant
from tllm.ops.edit.locate.head import WHOLE_VOCABULARY_ROWS, Head, chunks

_CANDIDATES = 50


def with_word_ends(model: Model, variants: Sequence[PromptVariant]) -> list[PromptVariant]:
    """Each target gains the likeliest next tokens that end its word and do not repeat it."""
    encoder, context = Encoder(model.tokenizer), model.architecture.context

    def word_end(variant: PromptVariant) -> str | None:
        target = encoder.decode(variant.target)
        if not re.match(rf"(?![{UNSPACED}])\w", target[-1]):
            return None
        # After a number or an address, a full stop could go on as ".5" or ".com".
        return r"\s" if re.search(r"[\d.@]", target) else r"\s|[.,;!?]$"

    def after_comma(variant: PromptVariant) -> str | None:
        return r"\s" if encoder.decode(variant.target).endswith(",") else None

    def extended(
        variant: PromptVariant, pattern: str | None, candidates: list[int]
    ) -> PromptVariant:
        if pattern is None or len(variant.tokens) >= context:
            return variant
        fitting = (
            token
            for token in candidates
            if token != variant.target[0]
            and re.match(pattern, encoder.continuation(variant.target, [token]))
        )
        return replace(variant, target=[*variant.target, next(fitting, encoder.ids("a\n")[-1])])

    for wanted in (word_end, after_comma):
        likeliest = _likeliest_next(model, variants)
        variants = list(map(extended, variants, map(wanted, variants), likeliest))
    return list(variants)


@torch.no_grad()
def _likeliest_next(model: Model, variants: Sequence[PromptVariant]) -> list[list[int]]:
    head, found = Head(model), []
    texts = [(w.prompt + w.target)[-model.architecture.context :] for w in variants]
    features = head.features(texts, [1] * len(texts), "Word ends")
    for rows in chunks(0, len(texts), WHOLE_VOCABULARY_ROWS):
        found += head.all_logits(features, rows, None).topk(_CANDIDATES).indices.tolist()
    return found
