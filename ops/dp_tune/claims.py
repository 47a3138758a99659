"""ε for each data set. It is a fact about the steps, and no measurement of weights shows it."""

from collections.abc import Sequence
from typing import Any

from tllm.ops.core.lifecycle.checks import Case, Judgement, Measured, Ruling, judge
from tllm.ops.core.progress import warn
from tllm.ops.core.storage.lineage import Claim, Step, step_name
from tllm.ops.core.storage.private_data import EPSILON

_UNSEEN = "another tool changed the weights; it holds if that tool never read this data"


def epsilon_claims(privacy: dict[str, Any], file: str) -> list[Claim]:
    """`privacy` is the statement that `file` holds."""
    if not privacy["private"]:
        return []
    claim = Claim(
        check=EPSILON,
        value=privacy["epsilon"],
        tolerance=0,
        better="lower",
        files={"statement": file},
        parameters={key: privacy[key] for key in ("delta", "unit", "ledger_id")}
        | {"ledgers": list(privacy["charges_by_ledger"])},
    )
    return [claim]


def _ledgers(case: Case) -> set[str]:
    """Those whose steps the claim's ε covers."""
    stated = case.claim.parameters
    others = stated.get("ledgers")
    return set(map(str, [stated.get("ledger_id"), *(others if isinstance(others, list) else ())]))


def _doubt(last: Case, own: Sequence[Case], steps: Sequence[Step]) -> str | None:
    """Why nobody can tell whether some step read the data without being counted."""
    counted = {case.number for case in own}
    for number, step in enumerate(steps, 1):
        if number > last.number and _ledgers(last) & set(step.unknown_ledgers):
            return f"{step_name(number, step)} ran on a machine that could not recognise this data"
        # A claim that lists no ledgers was made with no look at the steps before it.
        if number < last.number and number not in counted and "ledgers" not in last.settings:
            return f"{step_name(number, step)} may have read the same data"
    return None


def _rule(
    own: Sequence[Case], steps: Sequence[Step], outside: int
) -> tuple[Measured | Ruling, dict[str, Any]]:
    """On the last claim about one data set, and that set's row of the details."""
    *earlier, last = own
    stated, ledgers = last.claim.parameters, _ledgers(last)
    leaks = [step_name(n, s) for n, s in enumerate(steps, 1) if ledgers & set(s.bypassed_ledgers)]
    alike = (c for c in earlier if c.claim.parameters.get("delta") == stated.get("delta"))
    higher = [case for case in alike if case.claim.value > last.claim.value]
    doubt = _doubt(last, own, steps)
    found: Measured | Ruling
    if leaks:
        warn(f"{leaks[0]} read the data of step {last.number} without privacy, so ε is void.")
        found = Ruling("broken", "the same data was read without privacy", leaks[0])
    elif higher:
        note = f"its ledger lacked what step {higher[0].number} had spent"
        found = Ruling("broken", note, step_name(last.number, steps[last.number - 1]))
    elif doubt or outside >= last.number:
        found = Ruling("not checked", doubt or _UNSEEN)
    else:
        note = f"δ = {stated.get('delta')}, for each {stated.get('unit')}"
        found = Measured(last.claim.value, note)
    return found, {
        "ledger_id": str(stated.get("ledger_id")),
        "steps": [case.number for case in own],
        "epsilon": None if doubt or leaks or higher else last.claim.value,
        "delta": stated.get("delta"),
        "unit": stated.get("unit"),
        "read_without_privacy": leaks,
        "note": found.note,
    }


def _guarantee(row: dict[str, Any]) -> str:
    start = f"The private data of step {', '.join(map(str, row['steps']))}"
    if row["epsilon"] is None:
        return f"{start} has no guarantee: {row['note']}."
    return f"{start} has ε = {row['epsilon']:.3g} at δ = {row['delta']}, for each {row['unit']}."


@judge(EPSILON)
def _epsilon(cases: Sequence[Case], steps: Sequence[Step], outside: int) -> Judgement:
    groups: list[list[Case]] = []
    for case in cases:
        covered = [group for group in groups if _ledgers(group[-1]) <= _ledgers(case)]
        groups = [group for group in groups if group not in covered]
        groups.append([*sorted((c for g in covered for c in g), key=lambda c: c.number), case])
    rulings: dict[Case, Measured | Ruling] = {}
    rows = []
    for *earlier, last in groups:
        note = f"step {last.number} tuned on the same data, and its ε covers both"
        rulings |= dict.fromkeys(earlier, Ruling("superseded", note))
        rulings[last], row = _rule([*earlier, last], steps, outside)
        rows.append(row)
    return Judgement(rulings, {"privacy": rows}, list(map(_guarantee, rows)))
