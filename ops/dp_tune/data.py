"""Rows grouped into the units that privacy protects. No torch here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from os import PathLike

from tllm.ops.core.errors import InputError, refuse_all, suggestion
from tllm.ops.core.formats import field_name
from tllm.ops.core.passages import (
    COLUMNS,
    PROMPT_FIELDS,
    Data,
    Passage,
    parse_passage,
)
from tllm.ops.core.private_data import copies_holding
from tllm.ops.core.progress import log
from tllm.ops.core.provenance import record_digests
from tllm.ops.core.records import Record, parse_rows, read_documents
from tllm.ops.core.state import kept_records
from tllm.ops.dp_tune.settings import Task

_FEWEST_HOLDERS = 5


@dataclass(frozen=True)
class Row:
    passage: Passage
    label: str | None = None
    user: str | None = None
    digests: frozenset[int] = frozenset()


Unit = list[Row]  # one record, or all of one user's


def read_units(source: Data, user_field: str | None = None) -> list[Unit]:
    user = field_name(user_field) if user_field else None
    columns = (*COLUMNS, "label", "sentence")

    def parse(record: Record) -> Row:
        owner = record.text(user).strip() if user else None
        digests = record_digests(record.fields)
        if "label" not in record.fields:
            return Row(parse_passage(record), None, owner, digests)
        text = record.text("text", "sentence", *PROMPT_FIELDS).strip()
        label = record.get("label")
        label = str(label).lower() if isinstance(label, bool) else record.text("label").strip()
        return Row(Passage(record.where, text=text), label, owner, digests)

    if isinstance(source, str | PathLike):
        rows = _without_copies(read_documents(source, parse, columns))
    else:
        rows = parse_rows(enumerate(source, 1), "data", parse, columns)
    if any(row.label for row in rows):
        bare = (row.passage.where for row in rows if row.label is None)
        refuse_all([f"{where}: other rows have a 'label', and this has none." for where in bare])
    units: dict[object, Unit] = {}
    for index, row in enumerate(rows):
        # Splitting one person in two would weaken their guarantee; merging two would not.
        units.setdefault(row.user.casefold() if row.user else index, []).append(
            replace(row, user=None)
        )
    return list(units.values())


def _without_copies(rows: Sequence[Row]) -> list[Row]:
    """A record that a second file of a folder repeats would have twice its share of ε."""
    kept = []
    most: Counter[object] = Counter()
    for _, own in groupby(rows, lambda row: row.passage.where.rpartition(":")[0]):
        seen: Counter[object] = Counter()
        for row in own:
            seen[key := (row.digests, row.label, row.user)] += 1
            kept += [row] * (seen[key] > most[key])
        most.update({key: count - most[key] for key, count in seen.items() if count > most[key]})
    if len(kept) < len(rows):
        log.info(f"{len(rows) - len(kept)} rows repeat those of another file, and count once.")
    return kept


def task_of(units: Sequence[Unit]) -> Task:
    return "causal" if units[0][0].label is None else "classifier"


def label_list(units: Sequence[Unit], given: Sequence[str] = ()) -> list[str]:
    """The given labels, or else those that occur. Numbers sort as numbers."""
    found = {row.label for unit in units for row in unit if row.label}
    labels = list(dict.fromkeys(given)) or sorted(
        found, key=lambda x: (x.isdecimal() and len(x), x)
    )
    if len(labels) < 2:
        raise InputError("A classifier needs at least two labels. Add rows, or give --labels.")
    check_labels(units, labels)
    return labels


def check_common(units: Sequence[Unit]) -> None:
    """The list of labels is published, so one that few have would tell of them."""
    holders = Counter(label for unit in units for label in {row.label for row in unit})
    rows = (row for unit in units for row in unit if holders[row.label] < _FEWEST_HOLDERS)
    if rare := next(rows, None):
        raise InputError(
            f"{rare.passage.where}: this label is so rare that publishing it would tell of its "
            "rows. Give the list of labels, from public knowledge, as --labels."
        )


def check_labels(units: Sequence[Unit], labels: Sequence[str]) -> None:
    known = set(labels)
    odd = (row for unit in units for row in unit if row.label not in known)
    refuse_all(
        [
            f"{row.passage.where}: unknown label '{row.label}'. {suggestion(str(row.label), known)}"
            for row in odd
        ]
    )


def check_public(flag: str, public: Sequence[Unit], private: Sequence[Unit]) -> None:
    """What is measured on public rows gets no noise, so the private rows must not pose as them."""
    if task_of(public) != task_of(private):
        raise InputError(f"{flag} and --data must both have a 'label', or neither.")
    _refuse_shared(flag, public, _digests(private), "is in --data too")
    check_unguarded(flag, public)


def check_unguarded(flag: str, public: Sequence[Unit]) -> None:
    for copy in copies_holding(_digests(public)):
        if copy.exists():
            _refuse_shared(flag, public, kept_records(copy.parent) or set(), "has a privacy ledger")


def _digests(units: Sequence[Unit]) -> set[int]:
    return {found for unit in units for row in unit for found in row.digests}


def _refuse_shared(flag: str, public: Sequence[Unit], private: set[int], cause: str) -> None:
    shared = (row.passage.where for unit in public for row in unit if row.digests & private)
    refuse_all(
        [f"{at}: {flag} is read without noise, and this row {cause}. Remove it." for at in shared]
    )
