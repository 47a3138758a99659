"""All that was ever spent on some records, under whatever file name or ledger. No torch here."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.progress import log, warn
from tllm.ops.core.storage import private_data, state
from tllm.ops.core.storage.lineage import Claim, read_json
from tllm.ops.core.storage.provenance import Provenance
from tllm.ops.dp_tune.budget.accounting import Charge
from tllm.ops.dp_tune.budget.allowance import Allowance
from tllm.ops.dp_tune.budget.ledger import Ledger, LedgerEntry, locked, read_ledger
from tllm.ops.dp_tune.settings import PrivacySettings

_MOST_STEPS = 10**6  # a statement may be a stranger's
_OTHER_DATA = "If it used other data, add --new-data."


def _check_unit(where: object, unit: object, wanted: str, remedy: str = "") -> None:
    if unit != wanted:
        raise InputError(
            f"{where} protects each {unit}, and this run each {wanted}. Their budgets do not add "
            f"up, so use --user-field as the earlier runs did. {remedy}".rstrip()
        )


def _absorb_files(ledger: Ledger, paths: Sequence[Path]) -> None:
    for other in (read_ledger(path) for path in dict.fromkeys(paths) if path.exists()):
        _check_unit("An earlier run on these records", other.header.unit, ledger.header.unit)
        count = ledger.absorb(other.entries, other.header.id)
        if count and other.header.id == ledger.header.id:
            warn(f"{ledger.path} is out of date. The {count} steps that it lacks are counted too.")
        elif count:
            log.info(f"Counting {count} earlier steps on these records, from another ledger.")


def read_spending(path: Path) -> Ledger:
    """A ledger, with whatever else this machine has seen spent on its records."""
    ledger = read_ledger(path)
    records = state.kept_records(private_data.ledger_folder(ledger.header.id)) or set()
    _absorb_files(ledger, private_data.copies_holding(records))
    return ledger


def _stated_entries(source: Checkpoint, claim: Claim) -> list[LedgerEntry]:
    """The steps that the statement of an earlier step's claim lists."""
    name = claim.files.get("statement", "")
    if (file := source.evidence().get(name)) is None:
        raise InputError(f"{source.folder} lacks {name}, so what it spent is unknown. Restore it.")
    stated = read_json(file)
    try:
        listed = stated.get("charges_by_ledger") or {stated["ledger_id"]: stated["charges"]}
        found = [(origin, Charge(**row)) for origin, rows in listed.items() for row in rows]
        return [
            entry
            for origin, charge in found
            for entry in [LedgerEntry.of(charge, origin)] * min(charge.steps, _MOST_STEPS)
        ]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({first_line(error)}). Restore it.") from error


def _absorb_lineage(ledger: Ledger, source: Checkpoint, *, new_data: bool) -> None:
    """A ledger whose records this machine never saw is taken to be for these."""
    for number, step in enumerate(source.lineage.steps, 1):
        for claim in (claim for claim in step.claims if claim.check == private_data.EPSILON):
            name = str(claim.parameters.get("ledger_id"))
            is_same = name in ledger.charges_by_ledger
            if not is_same and (new_data or private_data.is_known(name)):
                continue
            where, remedy = f"Step {number} of {source.folder}", "" if is_same else _OTHER_DATA
            _check_unit(where, claim.parameters.get("unit"), ledger.header.unit, remedy)
            if count := ledger.absorb(_stated_entries(source, claim), name):
                lack = f"{where} spent {count} steps that the ledger lacks, and they count too."
                warn(f"{lack} {remedy}".rstrip())


def _check_unread(ledger: Ledger, source: Checkpoint, records: Set[int], new_data: bool) -> None:
    """No noise can hide what the starting model has learnt already."""
    for number, step in enumerate(source.lineage.steps, 1):
        where = f"Step {number} ({step.command}) of {source.folder}"
        read = state.kept_records(state.step_folder(step))
        if (read and read & records) or ledger.charges_by_ledger.keys() & step.bypassed_ledgers:
            raise InputError(
                f"{where} read some of this data without privacy, so no ε would hold for it. "
                "Start from a model before that step."
            )
        if read is None and step.command != "dp-tune" and not new_data:
            raise InputError(
                f"{where} may have read this data without privacy: this machine has no record of "
                f"that step. {_OTHER_DATA}"
            )


def _check_user_field(ledger: Ledger, field: str | None) -> None:
    if others := {entry.user_field for entry in ledger.entries} - {None, field}:
        raise InputError(
            f"Earlier runs on this data protected each '{others.pop()}', and another --user-field "
            "would change what ε means. Use that one."
        )


@contextmanager
def opened_ledger(
    place: Path,
    data: Provenance,
    source: Checkpoint,
    settings: PrivacySettings,
    allow: Callable[[Ledger], Allowance],
    *,
    spends: bool,
) -> Iterator[tuple[Ledger, Allowance]]:
    """The ledger at `place`, with all other spending on the data, and what that leaves.

    For a run that `spends`, all those ledgers are locked, and the data comes under this one.
    """
    with ExitStack() as held:

        def lock(path: Path, name: object) -> None:
            if spends:
                held.enter_context(locked(path, name))

        lock(place, place)
        ledger = read_ledger(place, settings.unit)
        _check_unit(place, ledger.header.unit, settings.unit)
        own = private_data.ledger_copy(ledger.header.id)
        copies = list(dict.fromkeys([own, *private_data.copies_holding(data.records)]))
        for path in copies:
            lock(path, "these records' budget")
        _absorb_files(ledger, [*copies, *private_data.ledgers_beside(data.sources)])
        _absorb_lineage(ledger, source, new_data=settings.new_data)
        _check_user_field(ledger, settings.folded_user_field)
        if not settings.not_private_seeded_noise:
            _check_unread(ledger, source, data.records, settings.new_data)
        ledger.copy = read_ledger(own) if own.exists() else Ledger(own, ledger.header)
        ledger.copy.absorb(ledger.entries, ledger.header.id)
        allowance = allow(ledger)
        if spends:
            private_data.remember_private(data.records, ledger.header.id)
            if not set(private_data.copies_holding(data.records)) <= set(copies):
                raise InputError("Another run began on these records just now. Wait for it.")
        yield ledger, allowance
