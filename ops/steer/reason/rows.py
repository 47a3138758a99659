"""A question's row of output, and the metrics of many rows."""

from collections.abc import Sequence
from typing import Any

from tllm.ops.core.generation.replies import Backend
from tllm.ops.core.uncertainty import Estimates, mean_of
from tllm.ops.steer.reason.answers import Answer, votes
from tllm.ops.steer.reason.questions import Question
from tllm.ops.steer.reason.search import Judge, ReasoningSearch, SearchOutcome
from tllm.ops.steer.reason.settings import ReasonMethod, ReasonSettings

Row = dict[str, Any]
BASELINES: tuple[ReasonMethod, ...] = ("single", "vote", "random")
_COUNTS = ("tokens", "generations", "invalid", "truncated")
METRICS = (
    "questions",
    "accuracy",
    "mean_accuracy",
    *_COUNTS,
    *(f"{method}_{name}" for method in BASELINES for name in ("accuracy", "tokens")),
)


def answer(
    question: Question, backend: Backend, settings: ReasonSettings, judge: Judge, seed: int
) -> Row:
    """All that does not depend on the question's id or expected answer."""

    def run(settings: ReasonSettings) -> SearchOutcome:
        return ReasoningSearch(question.text, backend, settings, judge, seed).run()

    found = run(settings)
    row: Row = {
        "answer": found.answer,
        "votes": votes(found.answers),
        "invalid": found.answers.count(None),
        "truncated": sum(reply.truncated for reply in found.replies),
        "rounds": len(found.rounds),
        "evicted": found.evicted,
        "tokens": found.tokens,
        "generations": found.generations,
        "trace": {"rounds": found.rounds, "solutions": [reply.text for reply in found.replies]},
    }
    if settings.baselines:
        # The vote must be able to start its last answer, or it would be left short of a match.
        matched = settings.token_budget or found.tokens + settings.max_new_tokens - 1
        row["baselines"] = {}
        for name in BASELINES:
            budget = matched if name == "vote" else settings.token_budget
            other = run(settings.replace(method=name, token_budget=budget))
            row["baselines"][name] = {"answer": other.answer, "tokens": other.tokens}
    return row


def labelled(question: Question, row: Row, *, traces: bool) -> Row:
    known = question.expected is not None
    return (
        ({} if question.id is None else {"id": question.id})
        | {"question": question.text}
        | {key: value for key, value in row.items() if traces or key != "trace"}
        | (
            {"expected": question.expected, "correct": row["answer"] == question.expected}
            if known
            else {}
        )
    )


def measure(rows: Sequence[Row]) -> tuple[dict[str, int], Estimates]:
    """Totals, and accuracies over the questions whose answers are known."""
    totals = {"questions": len(rows)} | {name: sum(row[name] for row in rows) for name in _COUNTS}
    compared = BASELINES if rows and "baselines" in rows[0] else ()
    for name in compared:
        totals[f"{name}_tokens"] = sum(row["baselines"][name]["tokens"] for row in rows)
    if not (known := [row for row in rows if "expected" in row]):
        return totals, {}
    scores: dict[str, list[float]] = {
        "accuracy": [row["correct"] for row in known],
        "mean_accuracy": [_share(row, row["expected"]) for row in known],
    }
    for name in compared:
        scores[f"{name}_accuracy"] = [
            r["baselines"][name]["answer"] == r["expected"] for r in known
        ]
    return totals, {name: mean_of(values) for name, values in scores.items()}


def _share(row: Row, wanted: Answer) -> float:
    return float(row["votes"].get(wanted, 0) / (sum(row["votes"].values()) + row["invalid"]))
