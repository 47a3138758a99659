"""Outcomes as the owner reads them: a row for each fact, and a few for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from tllm.ops.edit.division import Division
from tllm.ops.edit.facts.questions import Questions
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.history import fact_row, probe_row
from tllm.ops.edit.scoring.evaluation import Outcome
from tllm.ops.edit.scoring.judging import JudgedReply
from tllm.ops.edit.scoring.probes import Probe

SHOWN = 12  # rows of each kind in the result
_SHOWN_CHARACTERS = 110


def full_rows(
    facts: Sequence[Fact], outcomes: Sequence[Outcome], before: Mapping[Probe, JudgedReply]
) -> list[dict[str, Any]]:
    """The file can be read as facts again."""
    own: list[list[Outcome]] = [[] for _ in facts]
    for outcome in outcomes:
        own[outcome.probe.fact].append(outcome)
    return [_full_row(fact, found, before) for fact, found in zip(facts, own, strict=True)]


def _full_row(
    fact: Fact, outcomes: Sequence[Outcome], before: Mapping[Probe, JudgedReply]
) -> dict[str, Any]:
    def of(kind: str) -> list[Outcome]:
        return [outcome for outcome in outcomes if outcome.probe.kind == kind]

    (asked,), prefixed = of("efficacy"), of("prefix")
    probes = [
        probe_row(o.probe)
        | ({"before": before[o.probe].text} if o.probe in before else {})
        | {"after": o.reply.text, "passed": o.passed}
        | ({"leaked": list(o.leaked)} if o.baseline else {})
        for o in outcomes
        if o is not asked
    ]
    return fact_row(fact) | {
        "before": before[asked.probe].text if asked.probe in before else None,
        "after": asked.reply.text,
        "held": asked.passed,
        "prefix_held": prefixed[0].passed if prefixed else None,
        "paraphrases": list(fact.paraphrases),
        "paraphrases_held": [o.passed for o in of("paraphrase")],
        "neighbors": list(fact.neighbors),
        "neighbor_tokens_before": [before[o.probe].first_token for o in of("neighbor")],
        "neighbors_unchanged": [o.passed for o in of("neighbor")],
        "probes": probes,
    }


def brief(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."


def highlights(
    outcomes: Sequence[Outcome], before: Mapping[Probe, JudgedReply]
) -> dict[str, list[dict[str, str]]]:
    """The first few replies, look-alikes, misses and leaks."""

    def compared(found: Sequence[Outcome]) -> list[dict[str, str]]:
        return [
            {
                "asked": brief(o.probe.prompt),
                "before": brief(before[o.probe].text),
                "after": brief(o.reply.text),
            }
            for o in found[:SHOWN]
        ]

    missed = [o for o in outcomes if o.probe.asks and not o.passed]
    missed.sort(key=lambda outcome: outcome.probe.kind != "efficacy")
    return {
        "replies": compared(
            [o for o in outcomes if o.probe.kind == "efficacy" and o.probe in before]
        ),
        "misses": [
            {
                "probe": o.probe.kind,
                "asked": brief(o.probe.prompt[-_SHOWN_CHARACTERS:]),
                "after": brief(o.reply.text),
            }
            for o in missed[:SHOWN]
        ],
        "leaks": compared([outcome for outcome in outcomes if outcome.leaked]),
    }


def understood(facts: Sequence[Fact], parts: Division) -> list[dict[str, str]]:
    """For --dry-run: every fact as it was read, and how it would be taught."""
    gated = set(parts.gated)
    methods = dict.fromkeys(parts.gated, "gates") | dict.fromkeys(parts.banked, "bank")
    about = dict(zip(parts.gated, Questions(parts.gated).each, strict=True))
    return [
        {
            "where": fact.where,
            "prompt": "".join(f"[{role}] {text}\n" for role, text in fact.history) + fact.prompt,
            "target": fact.target,
            "subject": ", ".join(about[fact].names) if fact in gated else fact.subject,
            "form": "chat" if fact.chat else "text",
            "method": methods.get(fact, parts.plan.method),
        }
        for fact in facts
    ]
