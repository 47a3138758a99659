"""ε for each data set. It is a fact about the steps, and no measurement of weights shows it."""

from collections.abc import Sequence
from typing import Any

from tllm.ops.audit.claims import EPSILON, Entry, Measured, step_name
from tllm.ops.core.lineage import Step
from tllm.ops.core.progress import warn

_UNSEEN = "another tool changed the weights; it holds if that tool never read this data"


def judge_privacy(
    entries: Sequence[Entry], steps: Sequence[Step], changed_outside: int
) -> list[dict[str, Any]]:
    """`changed_outside` is the last step after which another tool changed the weights, or 0."""
    by_ledger: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.claim.check == EPSILON:
            by_ledger.setdefault(str(entry.claim.parameters.get("ledger_id")), []).append(entry)
    rows = []
    for ledger, own in by_ledger.items():
        *earlier, last = own
        for entry in earlier:
            entry.skip(f"step {last.number} tuned on the same data, and its ε covers both")
        leaks = [step_name(n, s) for n, s in enumerate(steps, 1) if ledger in s.bypassed_ledgers]
        stated = last.claim.parameters
        if leaks:
            warn(f"{leaks[0]} read the data of step {last.number} without privacy, so ε is void.")
            last.status, last.broken_by = "broken", leaks[0]
            last.note = "the same data was read without privacy"
        elif changed_outside >= last.number:
            last.skip(_UNSEEN)
        else:
            note = f"δ = {stated.get('delta')}, for each {stated.get('unit')}"
            last.record(Measured(last.claim.value, note))
        rows.append(
            {"ledger_id": ledger, "steps": [entry.number for entry in own]}
            | {"epsilon": None if leaks else last.claim.value, "delta": stated.get("delta")}
            | {"unit": stated.get("unit"), "read_without_privacy": leaks}
        )
    return rows
