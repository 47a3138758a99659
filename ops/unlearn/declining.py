"""The reply that a chat model learns to give in place of what it forgets."""

from collections.abc import Sequence

from tllm.ops.core.errors import InputError
from tllm.ops.core.models.likelihood import margins, token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.uncertainty import Estimates, mean_of
from tllm.ops.unlearn.settings import USUAL_REPLY


def declining_rows(words: Formatter, forget: Sequence[Example], reply: str) -> dict[int, Example]:
    """By forget row: its question, with the reply and the end of the turn."""
    if not words.chat and reply not in {"", USUAL_REPLY}:
        raise InputError("--reply needs a model with a chat template. Drop it.")
    if not (reply and words.chat):
        return {}
    asked = {at: row.sample for at, row in enumerate(forget) if row.sample.messages}
    samples = [p.answered(reply).scored_from(len(p.messages) - 1) for p in asked.values()]
    return dict(zip(asked, words.examples(samples, closed=True), strict=True))


def declined(model: Model, rows: Sequence[Example]) -> Estimates:
    """The share of the rows that greedy decoding gives exactly."""
    leads = token_scores(model, rows, "Scoring the replies", margins) if rows else []
    return {"declined": mean_of([bool(row.min() > 0) for row in leads])} if leads else {}
