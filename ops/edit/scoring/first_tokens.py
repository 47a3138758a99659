"""The papers' measure: whether greedy decoding starts with the target, whatever follows it."""

from collections.abc import Sequence

from tllm.ops.core.models.model import Model
from tllm.ops.core.models.scoring import top_tokens
from tllm.ops.edit.facts.prompts import PromptVariant


def starts_right(model: Model, variants: Sequence[PromptVariant], task: str) -> list[bool]:
    counts = [len(variant.target) for variant in variants]
    tops = top_tokens(model, [variant.tokens for variant in variants], counts, task)
    return [top == variant.target for top, variant in zip(tops, variants, strict=True)]
