"""The papers' measure: whether greedy decoding starts with the target, whatever follows it."""

from collections.abc import Sequence

from tllm.ops.core.models.model import Model
from tllm.ops.core.models.scoring import top_tokens
from tllm.ops.edit.facts.prompts import Wording


def starts_right(model: Model, wordings: Sequence[Wording], task: str) -> list[bool]:
    counts = [len(wording.target) for wording in wordings]
    tops = top_tokens(model, [wording.tokens for wording in wordings], counts, task)
    return [top == wording.target for top, wording in zip(tops, wordings, strict=True)]
