"""What a checkpoint's earlier edits mean for this one, and what this one leaves for later."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tllm.ops.core.checkpoints.evidence import Retired
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.storage.lineage import Claim, Step
from tllm.ops.core.text.conversations import with_history
from tllm.ops.edit.facts.records import Fact, FactKey, Turns, as_turns, history_row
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


@dataclass(frozen=True)
class LiveFact:
    """A fact that an edit taught, and that no later step replaced or took back."""

    fact: Fact
    step: int  # from 1
    position: int  # among that step's facts
    written: bool  # by locate-then-edit, and not into units of its own
    took_hold: bool  # whether its reply was right when it was taught
    holds: bool | None  # on these weights; None if they would have to be asked


def live_facts(checkpoint: Checkpoint, system: str | None = None) -> dict[FactKey, LiveFact]:
    """Oldest first. Replies under a `system` prompt are never stored."""
    lapsed, latest = _lapsed(checkpoint), {}
    for number, path in _fact_files(checkpoint):
        for at, (fact, record) in enumerate(_stored_records(path)):
            position, took_hold = record.fields.get("position", at), _took_hold(record)
            if not isinstance(position, int):
                raise record.refusal("'position' must be a whole number. Restore the file.")
            holds = (
                None
                if lapsed is None or (system and fact.chat)
                else (number, position) not in lapsed
            )
            if holds and number == len(checkpoint.lineage.steps):
                holds = took_hold
            gated = fact.chat and checkpoint.lineage.steps[number - 1].settings.get("gate_units")
            written = bool(record.fields.get("written", not (gated or fact.units)))
            latest[fact.key] = LiveFact(fact, number, position, written, took_hold, holds)
    return latest


def earlier_facts(checkpoint: Checkpoint, facts: Sequence[Fact]) -> list[Fact]:
    """The live facts, apart from those with the prompt of one of `facts`."""
    latest = {fact.key: fact for _, path in _fact_files(checkpoint) for fact in stored_facts(path)}
    replaced = {fact.key for fact in facts}
    return [fact for key, fact in latest.items() if key not in replaced]


def _fact_files(checkpoint: Checkpoint) -> Iterator[tuple[int, Path]]:
    evidence = checkpoint.evidence()
    for number, step in enumerate(checkpoint.lineage.steps, 1):
        for claim in step.claims:
            if step.command != "edit" or claim.check != "edit.efficacy":
                continue
            if (name := claim.files.get("facts", "")) in evidence:
                facts_version(claim)
                yield number, evidence[name]
            elif claim.parameters.get("banked"):
                raise InputError(
                    f"{checkpoint.lineage_folder / name} is missing. It says which added units "
                    "hold facts, and an edit would clear them. Restore it, or put an empty file "
                    "there to give up its facts."
                )
            else:
                warn(f"The model's {name} is missing, so its facts are not listed or protected.")


def _took_hold(record: Record) -> bool:
    probes = record.fields.get("probes")
    own = [p for p in probes if isinstance(p, dict)][:1] if isinstance(probes, list) else []
    return bool(own[0].get("passed") if own else record.fields.get("held"))  # as in version 1


def _lapsed(checkpoint: Checkpoint) -> set[tuple[int, int]] | None:
    """The steps and positions of earlier facts that the last step left wrong, if that is known."""
    last: Step | None = next(reversed(checkpoint.lineage.steps), None)
    noted: Any = last.settings.get("lapsed_facts") if last and last.command == "edit" else None
    if last is None or noted is None or last.weights_after != checkpoint.weights_hash:
        return None
    try:
        return {(int(step), int(at)) for step, positions in noted.items() for at in positions}
    except (AttributeError, TypeError, ValueError):
        return None


def lapsed_setting(lapsed: Iterable[LiveFact]) -> dict[int, list[int]]:
    """For the lineage, so that the next edit need not ask again. It quotes no fact."""
    found: dict[int, list[int]] = {}
    for live in lapsed:
        found.setdefault(live.step, []).append(live.position)
    return found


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
    return [fact for fact, _ in _stored_records(path)]


def _stored_records(path: Path) -> list[tuple[Fact, Record]]:
    if not path.stat().st_size:
        return []
    with reading(ReadOptions()):  # it is tllm's file, not one of the user's
        return read_records(path, lambda record: (_stored_fact(record), record), ["prompt"])


def _stored_fact(record: Record) -> Fact:
    record.used.update(record.fields)
    prompt, subject, start = (
        record.text("prompt"),
        record.text("subject"),
        record.get("subject_start"),
    )
    if not isinstance(start, int) or start < 0 or not prompt.startswith(subject, start):
        raise record.refusal("'subject_start' does not point at the subject. Restore the file.")
    span, units = (start, start + len(subject)), record.fields.get("units", [])
    if not isinstance(units, list) or not all(type(unit) is int and unit >= 0 for unit in units):
        raise record.refusal("'units' must be a list of whole numbers. Restore the file.")
    return Fact(
        prompt,
        record.text("target"),
        span,
        record.where,
        chat=bool(record.get("chat")),
        history=stored_history(record),
        guessed=bool(record.get("subject_guessed")),
        distinct=bool(record.get("distinct")),
        units=tuple(units),
    )


def stored_history(record: Record) -> Turns:
    return as_turns(record, with_history(record, []))


def stored_probe(row: dict[str, Any], fact: int) -> Probe:
    history = stored_history(Record(row, "a stored probe"))
    return Probe(row["kind"], fact, row["prompt"], row["chat"], history)


def fact_row(fact: Fact) -> dict[str, Any]:
    return (
        {
            "prompt": fact.prompt,
            "subject": fact.subject,
            "subject_start": fact.span[0],
            "subject_guessed": fact.guessed,
            "target": fact.target,
            "chat": fact.chat,
        }
        | history_row(fact.history)
        | ({"distinct": True} if fact.distinct else {})
    )


def probe_row(probe: Probe) -> dict[str, Any]:
    row = {"kind": probe.kind, "prompt": probe.prompt, "chat": probe.chat}
    return row | history_row(probe.history)


def claim_rows(
    facts: Sequence[Fact], written: Collection[Fact], outcomes: Sequence["Outcome"]
) -> list[dict[str, Any]]:
    """What an audit needs, and none of the model's words. A prefix may be private, so it is cut."""
    rows: list[dict[str, Any]] = [
        fact_row(fact)
        | {"written": fact in written}
        | ({"units": list(fact.units)} if fact.units else {})
        | {"probes": []}
        for fact in facts
    ]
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


def retiring(facts: Sequence[Fact]) -> Retired:
    """An old target may be the very secret that the new one is to cover."""
    keys = {fact.key for fact in facts}
    return lambda row: _stored_fact(Record(row, "a stored fact")).key in keys
