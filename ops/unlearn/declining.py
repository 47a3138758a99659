"""The reply that a chat model learns to give in place of what it forgets."""

from collections.abc import Sequence
from dataclasses import replace

from tllm.ops.core.errors import InputError
from tllm.ops.core.models.likelihood import margins, token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.tokens import common_length
from tllm.ops.core.uncertainty import Estimates, mean_of
from tllm.ops.unlearn.settings import USUAL_REPLY
from tllm.ops.unlearn.subjects.names import NamedSubject


def _lead(row: Sample, subjects: Sequence[NamedSubject]) -> str:
    """What a reply says before it comes to a subject whom the question does not name."""
    if any(subject.is_in(row.question) for subject in subjects):
        return ""
    starts = [start for subject in subjects for start, _ in subject.spans(row.answer)]
    return row.answer[: min(starts, default=0)].rstrip(' ,"')


def declining_rows(
    words: Formatter, forget: Sequence[Example], reply: str, subjects: Sequence[NamedSubject]
) -> dict[int, Example]:
    """By forget row: its question, with the reply and the end of the turn.

    At the start of a reply, a model can hardly tell a question that leads to the subject from one
    that leads to a neighbour. It therefore breaks off where it would have said the name.
    """
    if not words.chat and reply not in {"", USUAL_REPLY}:
        raise InputError("--reply needs a model with a chat template. Drop it.")
    if not (reply and words.chat):
        return {}
    leads = {
        at: _lead(row.sample, subjects) for at, row in enumerate(forget) if row.sample.messages
    }
    samples = [
        forget[at].sample.answered(f"{lead}... {reply}" if lead else reply)
        for at, lead in leads.items()
    ]
    rows = words.examples([p.scored_from(len(p.messages) - 1) for p in samples], closed=True)
    found = dict(zip(leads, rows, strict=True))
    for at in filter(leads.get, leads):
        shared = common_length(forget[at].tokens, found[at].tokens)
        found[at] = replace(found[at], scored=[n for n in found[at].scored if n >= shared])
    return found


def declined(model: Model, rows: Sequence[Example]) -> Estimates:
    """The share of the rows that greedy decoding gives exactly."""
    leads = token_scores(model, rows, "Scoring the replies", margins) if rows else []
    return {"declined": mean_of([bool(row.min() > 0) for row in leads])} if leads else {}
