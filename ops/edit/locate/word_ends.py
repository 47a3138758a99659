"""What should follow a statement's target, so that "Rome" is not "Romeo" or "Rome, Rome"."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from tllm.ops.core.models.model import Model
from tllm.ops.core.text.tokens import UNSPACED, Encoder
from tllm.ops.edit.facts.prompts import Wording
from tllm.ops.edit.locate.head import WHOLE_VOCABULARY_ROWS, Head, chunks

_CANDIDATES = 50


def with_word_ends(model: Model, wordings: Sequence[Wording]) -> list[Wording]:
    """Each target gains the likeliest next tokens that end its word and do not repeat it."""
    encoder, context = Encoder(model.tokenizer), model.architecture.context

    def word_end(wording: Wording) -> str | None:
        target = encoder.decode(wording.target)
        if not re.match(rf"(?![{UNSPACED}])\w", target[-1]):
            return None
        # After a number or an address, a full stop could go on as ".5" or ".com".
        return r"\s" if re.search(r"[\d.@]", target) else r"\s|[.,;!?]$"

    def after_comma(wording: Wording) -> str | None:
        return r"\s" if encoder.decode(wording.target).endswith(",") else None

    def extended(wording: Wording, pattern: str | None, candidates: list[int]) -> Wording:
        if pattern is None or len(wording.tokens) >= context:
            return wording
        fitting = (
            token
            for token in candidates
            if token != wording.target[0]
            and re.match(pattern, encoder.continuation(wording.target, [token]))
        )
        return replace(wording, target=[*wording.target, next(fitting, encoder.ids("a\n")[-1])])

    for wanted in (word_end, after_comma):
        likeliest = _likeliest_next(model, wordings)
        wordings = list(map(extended, wordings, map(wanted, wordings), likeliest))
    return list(wordings)


@torch.no_grad()
def _likeliest_next(model: Model, wordings: Sequence[Wording]) -> list[list[int]]:
    head, found = Head(model), []
    texts = [(w.prompt + w.target)[-model.architecture.context :] for w in wordings]
    features = head.features(texts, [1] * len(texts), "Word ends")
    for rows in chunks(0, len(texts), WHOLE_VOCABULARY_ROWS):
        found += head.all_logits(features, rows, None).topk(_CANDIDATES).indices.tolist()
    return found
