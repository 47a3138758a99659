"""What should follow a statement's target, so that "Rome" does not run on into "Romeo"."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from tllm.ops.core.model import Model
from tllm.ops.core.tokens import UNSPACED, Encoder
from tllm.ops.edit.head import WHOLE_VOCABULARY_ROWS, Head, chunks
from tllm.ops.edit.wordings import Wording

_CANDIDATES = 50


@torch.no_grad()
def with_word_ends(model: Model, wordings: Sequence[Wording]) -> list[Wording]:
    """Each target gains the likeliest next token that ends its word and does not repeat it."""
    encoder, head, likeliest = Encoder(model.tokenizer), Head(model), []
    texts = [
        (wording.prompt + wording.target)[-model.architecture.context :] for wording in wordings
    ]
    features = head.features(texts, [1] * len(texts), "Word ends")
    for rows in chunks(0, len(texts), WHOLE_VOCABULARY_ROWS):
        likeliest += head.all_logits(features, rows, None).topk(_CANDIDATES).indices.tolist()

    def ended(wording: Wording, candidates: list[int]) -> Wording:
        target = encoder.decode(wording.target)
        if (
            not re.match(rf"(?![{UNSPACED}])\w", target[-1])
            or len(wording.tokens) >= model.architecture.context
        ):
            return wording
        # After a number or an address, a full stop could go on as ".5" or ".com".
        ends = r"\s" if re.search(r"[\d.@]", target) else r"\s|[.,;!?]$"
        fitting = (
            token
            for token in candidates
            if token != wording.target[0]
            and re.match(ends, encoder.continuation(wording.target, [token]))
        )
        return replace(wording, target=[*wording.target, next(fitting, encoder.ids("a\n")[-1])])

    return list(map(ended, wordings, likeliest))
