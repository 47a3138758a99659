"""What a checkpoint's earlier edits mean for this one, and what this one leaves for later."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tllm.ops.core.checkpoints.evidence import Retired
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.text.conversations import with_history
from tllm.ops.edit.facts.records import Fact, Turns, as_turns
from tllm.ops.edit.scoring.probes import Probe

if TYPE_CHECKING:  # it needs torch, and a job reads the history before that
    from tllm.ops.edit.scoring.evaluation import Outcome

FACTS_VERSION = 2  # of the per-fact file


def facts_version(claim: Claim) -> int:
    """Version 1 has no number, and its claims were measured on a reply's first tokens."""
    found = claim.parameters.get("facts_version", 1)
    if found not in range(1, FACTS_VERSION + 1):
        raise InputError(f"An edit's facts have format {found!r}, which is newer. Upgrade tllm.")
    return int(found)


def original_weights(checkpoint: Checkpoint) -> str:
    """The hash of the weights before an unbroken run of edits that ends at these.

    Edits aim to leave ordinary text alone, so the original's statistics still describe it.
    """
    weights = checkpoint.weights_hash
    for step in reversed(checkpoint.lineage.steps):
        if step.command != "edit" or step.weights_after != weights:
            break
        weights = step.weights_before
    return weights


def earlier_facts(checkpoint: Checkpoint, facts: Sequence[Fact]) -> list[Fact]:
    """Facts from earlier edits, apart from those whose prompt has since been given a new target."""
    evidence = checkpoint.evidence()
    latest: dict[tuple[Turns, str], Fact] = {}
    for step in checkpoint.lineage.steps:
        for claim in step.claims:
            if step.command == "edit" and claim.check == "edit.efficacy":
                name = claim.files.get("facts", "")
                if name not in evidence:
                    warn(f"The model's {name} is missing, so its facts are not protected.")
                    continue
                facts_version(claim)
                latest |= {fact.key: fact for fact in stored_facts(evidence[name])}
    replaced = {fact.key for fact in facts}
    return [fact for key, fact in latest.items() if key not in replaced]


def gate_units(checkpoint: Checkpoint) -> dict[int, list[int]]:
    """The MLP units that the last edit with gates took over, by layer."""
    shape = checkpoint.architecture
    recorded = [step.settings.get("gate_units") for step in checkpoint.lineage.steps]
    found: Any = next(filter(None, reversed(recorded)), {})
    try:
        units = {
            int(layer): list(dict.fromkeys(map(int, indices))) for layer, indices in found.items()
        }
    except (AttributeError, TypeError, ValueError):
        units = {-1: []}
    if not all(
        0 <= layer < shape.depth and all(0 <= at < shape.projection(layer).inputs for at in indices)
        for layer, indices in units.items()
    ):
        raise InputError(f"{checkpoint.folder}: 'gate_units' in its lineage do not fit the model.")
    return units


def stored_facts(path: Path) -> list[Fact]:
    """None are left once later steps have replaced or forgotten them all."""
    with reading(ReadOptions()):  # it is tllm's file, not one of the user's
        return read_records(path, _stored_fact, ["prompt"]) if path.stat().st_size else []


def _stored_fact(record: Record) -> Fact:
    record.used.update(record.fields)
    prompt, subject, start = (
        record.text("prompt"),
        record.text("subject"),
        record.get("subject_start"),
    )
    if not isinstance(start, int) or start < 0 or not prompt.startswith(subject, start):
        raise record.refusal("'subject_start' does not point at the subject. Restore the file.")
    span = (start, start + len(subject))
    return Fact(
        prompt,
        record.text("target"),
        span,
        record.where,
        chat=bool(record.get("chat")),
        history=stored_history(record),
        guessed=bool(record.get("subject_guessed")),
    )


def stored_history(record: Record) -> Turns:
    return as_turns(record, with_history(record, []))


def stored_probe(row: dict[str, Any], fact: int) -> Probe:
    history = stored_history(Record(row, "a stored probe"))
    return Probe(row["kind"], fact, row["prompt"], row["chat"], history)


def _history_row(history: Turns) -> dict[str, Any]:
    return {"history": [{"role": r, "content": text} for r, text in history]} if history else {}


def fact_row(fact: Fact) -> dict[str, Any]:
    return {
        "prompt": fact.prompt,
        "subject": fact.subject,
        "subject_start": fact.span[0],
        "subject_guessed": fact.guessed,
        "target": fact.target,
        "chat": fact.chat,
    } | _history_row(fact.history)


def probe_row(probe: Probe) -> dict[str, Any]:
    row = {"kind": probe.kind, "prompt": probe.prompt, "chat": probe.chat}
    return row | _history_row(probe.history)


def claim_rows(facts: Sequence[Fact], outcomes: Sequence["Outcome"]) -> list[dict[str, Any]]:
    """What an audit needs, and none of the model's words. A prefix may be private, so it is cut."""
    rows: list[dict[str, Any]] = [fact_row(fact) | {"probes": []} for fact in facts]
    for outcome in outcomes:
        probe, baseline = outcome.probe, outcome.baseline
        row: dict[str, Any] = probe_row(probe) if probe.kind != "prefix" else {"kind": probe.kind}
        row["passed"] = outcome.passed
        if baseline:
            # What did not change, anyone can get from these weights.
            row["answer"] = baseline.answer if outcome.passed else None
            row["first_token"] = (
                baseline.first_token if outcome.counts_in("first_token_locality") else None
            )
            row |= {"innocent": baseline.innocent, "leaked": bool(outcome.leaked)}
        rows[probe.fact]["probes"].append(row)
    return rows


def replaced_by(facts: Sequence[Fact]) -> Retired:
    """An old target may be the very secret that the new one is to cover."""
    keys = {fact.key for fact in facts}
    return lambda row: _stored_fact(Record(row, "a stored fact")).key in keys
