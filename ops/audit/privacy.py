"""ε for each data set. It is a fact about the steps, and no measurement of weights shows it."""

from collections.abc import Sequence
from typing import Any

from tllm.ops.audit.claims import Entry, Measured, step_name
from tllm.ops.core.progress import warn
from tllm.ops.core.storage.lineage import Step
from tllm.ops.core.storage.private_data import EPSILON

_UNSEEN = "another tool changed the weights; it holds if that tool never read this data"


def _ledgers(entry: Entry) -> set[str]:
    """Those whose steps the claim's ε covers."""
    stated = entry.claim.parameters
    others = stated.get("ledgers")
    return set(map(str, [stated.get("ledger_id"), *(others if isinstance(others, list) else ())]))


def _doubt(last: Entry, own: Sequence[Entry], steps: Sequence[Step]) -> str | None:
    """Why nobody can tell whether some step read the data without being counted."""
    counted = {entry.number for entry in own}
    for number, step in enumerate(steps, 1):
        if number > last.number and _ledgers(last) & set(step.unknown_ledgers):
            return f"{step_name(number, step)} ran on a machine that could not recognise this data"
        # A claim that lists no ledgers was made with no look at the steps before it.
        if number < last.number and number not in counted and "ledgers" not in last.settings:
            return f"{step_name(number, step)} may have read the same data"
    return None


def _judge(own: Sequence[Entry], steps: Sequence[Step], outside: int) -> dict[str, Any]:
    *earlier, last = own
    for entry in earlier:
        entry.status = "superseded"
        entry.note = f"step {last.number} tuned on the same data, and its ε covers both"
    stated, ledgers = last.claim.parameters, _ledgers(last)
    leaks = [step_name(n, s) for n, s in enumerate(steps, 1) if ledgers & set(s.bypassed_ledgers)]
    alike = (e for e in earlier if e.claim.parameters.get("delta") == stated.get("delta"))
    doubt = _doubt(last, own, steps)
    if leaks:
        warn(f"{leaks[0]} read the data of step {last.number} without privacy, so ε is void.")
        last.status, last.broken_by = "broken", leaks[0]
        last.note = "the same data was read without privacy"
    elif higher := [entry for entry in alike if entry.claim.value > last.claim.value]:
        last.status, last.broken_by = "broken", step_name(last.number, steps[last.number - 1])
        last.note = f"its ledger lacked what step {higher[0].number} had spent"
    elif doubt:
        last.skip(doubt)
    elif outside >= last.number:
        last.skip(_UNSEEN)
    else:
        note = f"δ = {stated.get('delta')}, for each {stated.get('unit')}"
        last.record(Measured(last.claim.value, note))
    return {
        "ledger_id": str(stated.get("ledger_id")),
        "steps": [entry.number for entry in own],
        "epsilon": None if doubt or last.status == "broken" else last.claim.value,
        "delta": stated.get("delta"),
        "unit": stated.get("unit"),
        "read_without_privacy": leaks,
        "note": last.note,
    }


def judge_privacy(
    entries: Sequence[Entry], steps: Sequence[Step], changed_outside: int
) -> list[dict[str, Any]]:
    """`changed_outside` is the last step after which another tool changed the weights, or 0."""
    groups: list[list[Entry]] = []
    for entry in (entry for entry in entries if entry.claim.check == EPSILON):
        covered = [group for group in groups if _ledgers(group[-1]) <= _ledgers(entry)]
        groups = [group for group in groups if group not in covered]
        groups.append([*sorted((e for g in covered for e in g), key=lambda e: e.number), entry])
    return [_judge(group, steps, changed_outside) for group in groups]
