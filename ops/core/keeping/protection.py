"""Which claims a step keeps, retires or cannot keep. It is all settled before any work."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tllm.ops.core.checkpoints.evidence import Row, is_private
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.keeping.drills import KEEPERS, Contradiction, Drill
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.entries import DAMAGE, Entry, list_claims, worded_as_then
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.lifecycle.needs import supply
from tllm.ops.core.lifecycle.operation import current_call
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import log, warn
from tllm.ops.core.settings import Place
from tllm.ops.core.storage import private_data, provenance, state
from tllm.ops.core.storage.lineage import Retirement

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

_NAMED = 3
_PRIVATE = "its data has a privacy ledger, and replay would read it without noise"


def keepable(
    source: Checkpoint, given: Mapping[str, Place], options: RunOptions, *, every: bool = True
) -> list[Entry]:
    """The claims that have a keeper. One that cannot be replayed is `not checked`, with a note.

    Without `every`, those that are only for `repair` are left out, and their data is not read.
    """
    claims = list_claims(source, options)  # which also imports the keepers
    wanted = {name for name, keeper in KEEPERS.items() if every or keeper.protects}
    entries = [entry for entry in claims if entry.claim.check in wanted]
    supply(entries, given, lambda claim: Entry(claim, None, 0, source, options), quiet=True)
    entries = [entry for entry in entries if entry.step and entry.status != "superseded"]
    for entry in entries:
        if entry.status is None and _is_guarded(entry):
            entry.skip(_PRIVATE)
    return entries


def _is_guarded(entry: Entry) -> bool:
    """What a checkpoint carries is public. Anything else may be among the private records."""
    if entry.step is None or not (entry.need or any(map(is_private, entry.claim.files.values()))):
        return False
    read = provenance.Provenance(state.kept_records(state.step_folder(entry.step)) or set())
    guards = (private_data.guarding_ledgers(found) for found in (read, entry.read))
    return bool(entry.step.bypassed_ledgers or any(guards))


def drills_of(model: "Model", entry: Entry, *, mending: bool = False) -> list[Drill]:
    keeper = KEEPERS[entry.claim.check]
    try:
        with worded_as_then(entry):
            found = ((mending and keeper.mending) or keeper.drills)(model, entry)
    except DAMAGE as error:
        entry.skip(str(error) if isinstance(error, InputError) else "its record is damaged")
        warn(f"{entry.name} cannot be replayed: {entry.note}")
        return []
    provenance.current().parts.update(entry.read.read)
    return [drill for drill in found if drill.examples]


class Protection:
    """For the running operation. `own` are the checks that it keeps by means of its own."""

    def __init__(
        self, source: Checkpoint, options: RunOptions, lessons: Lessons, own: str | None = None
    ) -> None:
        keeping, self._lacking = current_call().keeping, list[Entry]()
        self._contradictions: dict[Entry, Contradiction] = {}
        self.entries: list[Entry] = []
        if not keeping.keep_claims or not (source.lineage.steps or keeping.given):
            return
        found = keepable(source, keeping.given or {}, options, every=bool(lessons))
        found = [entry for entry in found if not (own and entry.claim.check.startswith(own))]
        for entry in found if lessons else ():
            self._overrule(entry, lessons)
        live = [e for e in found if KEEPERS[e.claim.check].protects and e.status != "superseded"]
        self.entries = [entry for entry in live if entry.status is None]
        self._lacking = [entry for entry in live if entry.status]
        for entry in self._lacking:
            warn(f"This step may undo {self._what(entry)}, which it cannot keep: {entry.note}.")
        if self.entries:
            log.info(f"Keeping {'; '.join(map(self._what, self.entries))}.")

    def __bool__(self) -> bool:
        return bool(self.entries or any(c.enforce for c in self._contradictions.values()))

    @staticmethod
    def _what(entry: Entry) -> str:
        return f"{KEEPERS[entry.claim.check].protects} of step {entry.number}"

    def _overrule(self, entry: Entry, lessons: Lessons) -> None:
        try:
            found = KEEPERS[entry.claim.check].contradiction(entry, lessons)
        except DAMAGE:  # `drills_of` and an audit say so
            return
        if found is None:
            return
        self._contradictions[entry], entry.retiring = found, frozenset(found.rows)
        entry.status = "superseded" if found.is_whole else entry.status
        part = "" if found.is_whole else f"{len(found.rows)} row(s) of "
        named = "; ".join([*found.named[:_NAMED], *["..."] * (len(found.named) > _NAMED)])
        say = log.info if lessons.forgotten else warn  # to forget is to contradict, on purpose
        say(f"Retiring {part}{entry.name}, since {found.reason}{': ' * bool(named)}{named}")

    @property
    def frozen_layers(self) -> int:
        return max((KEEPERS[e.claim.check].frozen_layers(e) for e in self.entries), default=0)

    def drills(self, model: "Model") -> list[tuple[Entry | None, Drill]]:
        """`model` has the step's starting weights."""
        enforced = [(None, c.enforce(model)) for c in self._contradictions.values() if c.enforce]
        return [*((e, drill) for e in self.entries for drill in drills_of(model, e)), *enforced]

    def give_up(self, reason: str) -> None:
        for entry in self.entries:
            entry.skip(reason)
            warn(f"This step may undo {self._what(entry)}, which it cannot keep: {reason}.")
        self._lacking, self.entries = [*self._lacking, *self.entries], []

    def details(self, slipped: Sequence[Entry | None] | None = None) -> dict[str, Any]:
        """With no word of what `slipped`, it is a plan."""

        def row(entry: Entry, status: str, note: str | None = None) -> dict[str, Any]:
            found = {"step": entry.number, "check": entry.claim.check, "status": status}
            return found | {"note": note or None}

        done = "to keep" if slipped is None else "kept"
        rows = [
            row(e, "not kept" if e.status else "slipped" if e in (slipped or ()) else done, e.note)
            for e in (*self.entries, *self._lacking)
        ]
        for entry, found in self._contradictions.items():
            part = "" if found.is_whole else f"{len(found.rows)} row(s): "
            rows.append(row(entry, "retired", part + found.reason))
        return {"earlier_claims": sorted(rows, key=lambda row: row["step"])} if rows else {}

    def report(self, found: Findings, slipped: Sequence[Entry | None]) -> Findings:
        """The step's findings, with what became of the earlier claims on its saved weights."""
        for entry in filter(None, dict.fromkeys(slipped)):
            warn(f"Replay did not keep all of {self._what(entry)}. Run `tllm repair`.")
        retirements = [
            Retirement(
                step=e.number,
                check=e.claim.check,
                reason=c.reason,
                rows=[*c.rows] * (not c.is_whole),
            )
            for e, c in self._contradictions.items()
            if c.facts is None
        ]
        tests = list(
            filter(None, [found.retired, *(c.facts for c in self._contradictions.values())])
        )

        def is_retired(row: Row) -> bool:
            return any(test(row) for test in tests)

        details = found.details | self.details(slipped)
        return replace(found, details=details, retired=is_retired, retirements=retirements)
