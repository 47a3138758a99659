"""What should follow a statement's target, so that "Rome" is not "Romeo" or "Rome, Rome"."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from tllm.ops.core.models.devices import run_batches
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import batches, pack
from tllm.ops.core.text.tokens import UNSPACED, Encoder
from tllm.ops.edit.facts.prompts import PromptVariant
from tllm.ops.edit.placement import pack_nodes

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
    texts = [(w.prompt + w.target)[-model.architecture.context :] for w in variants]
    found: list[list[int]] = [[] for _ in texts]

    def predict(batch: Sequence[int]) -> None:
        tree = pack([texts[i] for i in batch])
        logits = model.logits(final_states(model, tree)[[path[-1] for path in tree.paths]])
        for index, tokens in zip(batch, logits.topk(_CANDIDATES).indices.tolist(), strict=True):
            found[index] = tokens

    run_batches(predict, batches(texts, pack_nodes(model)), "Word ends")
    return found
