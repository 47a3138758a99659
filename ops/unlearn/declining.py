"""The reply that a chat model learns to give in place of what it forgets."""

from collections.abc import Sequence

from tllm.ops.core.errors import InputError
from tllm.ops.core.models.likelihood import margins, token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.uncertainty import Estimates, mean_of
from tllm.ops.unlearn.settings import USUAL_REPLY
from tllm.ops.unlearn.subjects.names import NamedSubject


def _only_leads_to(row: Sample, subjects: Sequence[NamedSubject]) -> bool:
    asks, tells = (any(s.is_in(text) for s in subjects) for text in (row.question, row.answer))
    return tells and not asks


def declining_rows(
    words: Formatter, forget: Sequence[Example], reply: str, subjects: Sequence[NamedSubject]
) -> dict[int, Example]:
    """By forget row: its question, with the reply and the end of the turn.

    Not for a question that only leads to a subject's name. A model can hardly tell that from one
    that leads to a neighbour's, and would decline both.
    """
    if not words.chat and reply not in {"", USUAL_REPLY}:
        raise InputError("--reply needs a model with a chat template. Drop it.")
    if not (reply and words.chat):
        return {}
    rows = ((at, row.sample) for at, row in enumerate(forget) if row.sample.messages)
    asked = {at: row for at, row in rows if not _only_leads_to(row, subjects)}
    samples = [p.answered(reply).scored_from(len(p.messages) - 1) for p in asked.values()]
    return dict(zip(asked, words.examples(samples, closed=True), strict=True))


def declined(model: Model, rows: Sequence[Example]) -> Estimates:
    """The share of the rows that greedy decoding gives exactly."""
    leads = token_scores(model, rows, "Scoring the replies", margins) if rows else []
    return {"declined": mean_of([bool(row.min() > 0) for row in leads])} if leads else {}
