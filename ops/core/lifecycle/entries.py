"""A lineage's claims, and what an audit finds of each. No torch here."""

import pkgutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import tllm.ops
from tllm.ops.core.checkpoints.evidence import claim_files, is_private
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.checks import CHECKS, JUDGES, Case, KeyNeed, Measured, Ruling, Status
from tllm.ops.core.options import RunOptions
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.storage.provenance import Provenance

# A lineage may come from a stranger, with any values in it.
DAMAGE = (InputError, KeyError, TypeError, ValueError, IndexError, RecursionError)


@cache
def import_checks() -> None:
    """The modules of tllm.ops that register checks and keepers. A lineage names none."""
    for _, name, is_package in pkgutil.walk_packages(tllm.ops.__path__, "tllm.ops."):
        if (
            is_package
            or name.count(".") == 2
            or name.endswith((".claims", ".keeping", ".perplexity"))
        ):
            import_module(name)


@dataclass(eq=False)
class Entry(Case):
    """A case, and what became of it."""

    verified: bool = True  # whether `given` is known to be the step's own data
    status: Status | None = None  # until it is measured
    now: float | None = None
    note: str = ""
    broken_by: str | None = None
    trail: dict[str, float] = field(default_factory=dict)  # its value by stage, latest first
    read: Provenance = field(default_factory=Provenance)  # the records of `given`

    @property
    def name(self) -> str:
        return f"step {self.number}'s {self.claim.check}"

    @property
    def then(self) -> float | None:
        return self.claim.value if self.step else None

    @property
    def limit(self) -> float | None:
        """The worst value that holds. A key's verdict rests on its p-value instead."""
        claim = self.claim
        if isinstance(self.need, KeyNeed):
            return None
        if self.missed_goal:
            return claim.goal
        return claim.value + (claim.tolerance if claim.better == "lower" else -claim.tolerance)

    @property
    def missed_goal(self) -> bool:
        claim = self.claim
        if claim.goal is None:
            return False
        return claim.value > claim.goal if claim.better == "lower" else claim.value < claim.goal

    def holds(self, found: Measured) -> bool:
        if found.holds is not None or self.limit is None:
            return bool(found.holds)
        margin = found.value - self.limit
        return (-margin if self.claim.better == "lower" else margin) >= -1e-9 * abs(self.limit)

    def skip(self, reason: str) -> None:
        self.status, self.note = "not checked", reason

    def record(self, found: Measured | Ruling) -> None:
        if isinstance(found, Ruling):
            self.status, self.note, self.broken_by = found.status, found.note, found.broken_by
            return
        if found.then is not None:
            self.claim = self.claim.model_copy(update={"value": found.then})
        self.now, self.note = found.value, found.note
        self.status = "not checked" if found.unsure else "held" if self.holds(found) else "broken"
        if self.status == "broken" and self.limit is not None:
            bound = "at most" if self.claim.better == "lower" else "at least"
            wanted = "its step missed the goal of" if self.missed_goal else "must be"
            self.note = "; ".join(filter(None, [f"{wanted} {bound} {self.limit:.3g}", self.note]))

    def prepare(self) -> None:
        """Learn what it needs from its check, or why it cannot be measured."""
        if self.claim.check in JUDGES:
            return
        for number, found in self.retirements:
            if not found.rows:
                self.status, self.note = "superseded", f"step {number} retired it: {found.reason}"
                return
        if (check := CHECKS.get(self.claim.check)) is None:
            return self.skip("this release has no such check")
        self.need = None if check.kept in self.claim.files else check.needs
        try:
            if check.prepare:
                check.prepare(self)
        except InputError as error:
            return self.skip(str(error))
        lost = [name for role, name in self.claim.files.items() if role not in self.files]
        if carried := [name for name in lost if not is_private(name)]:
            self.skip(f"{carried[0]} is missing")
        elif lost:
            self.skip("what it was measured on stays on the machine that ran the step")

    @property
    def row(self) -> dict[str, Any]:
        found = {"step": self.number, "check": self.claim.check, "status": self.status}
        found |= {"then": self.then, "now": self.now}
        note = "; ".join(filter(None, [self.note, *self._history()]))
        return found | {"broken_by": self.broken_by, "note": note or None}

    def _history(self) -> list[str]:
        """What later steps did that changes the meaning of its value."""
        notes = [f"step {n} retired {len(x.rows)} row(s)" for n, x in self.retirements if x.rows]
        for number, step in enumerate(self.source.lineage.steps, 1):
            tests = step.settings.get("replayed_tests")
            if isinstance(tests, list) and [self.number, self.claim.check] in tests:
                notes.append(f"step {number} trained on its test prompts")
        return notes * (self.status != "superseded")


def worded_as_then(case: Case) -> AbstractContextManager[None]:
    """Within it, rows become tokens as they did in the claim's step."""
    return reading(ReadOptions(**(case.step and case.step.wording) or {"special_tokens": "spell"}))


def list_claims(source: ModelFiles, options: RunOptions) -> list[Entry]:
    import_checks()
    carried = source.evidence()
    entries = [
        Entry(claim, step, number, source, options, claim_files(carried, step, claim))
        for number, step in enumerate(source.lineage.steps, 1)
        for claim in step.claims
    ]
    for entry in entries:
        entry.later = [other for other in entries if other.number > entry.number]
        entry.prepare()
    return entries
