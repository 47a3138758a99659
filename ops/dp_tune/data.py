"""Rows grouped into the units that privacy protects. No torch here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from os import PathLike
from pathlib import Path

from tllm.ops.core.data.formats import field_name
from tllm.ops.core.data.labels import refuse_lookalikes
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_documents
from tllm.ops.core.data.unused import could_matter
from tllm.ops.core.errors import InputError, refuse_all, suggestion
from tllm.ops.core.progress import log
from tllm.ops.core.settings import Data
from tllm.ops.core.storage.private_data import copies_holding
from tllm.ops.core.storage.provenance import record_digests
from tllm.ops.core.storage.state import kept_records
from tllm.ops.core.text.conversations import LIST_FIELDS, PROMPT_FIELDS, RESPONSE_FIELDS, prompt_of
from tllm.ops.core.text.samples import COLUMNS, Sample, parse_sft_sample
from tllm.ops.dp_tune.settings import Task

_FEWEST_HOLDERS = 5
_ROW_NAMES = {"id", "idx", "uuid"}


@dataclass(frozen=True, slots=True)
class PrivateRow:
    sample: Sample
    label: str | None = None
    user: str | None = None
    digests: tuple[int, ...] = ()


Unit = list[PrivateRow]  # one record, or all of one user's


def _row(record: Record, user: str | None, task: Task | None) -> PrivateRow | None:
    owner = record.text(user).strip() if user else None
    digests, is_labelled = tuple(record_digests(record.fields)), "label" in record.fields
    if task is None and is_labelled and record.has(*RESPONSE_FIELDS, *LIST_FIELDS, "chosen"):
        raise record.refusal(
            "it has a reply and a 'label'. Say which to learn: --task causal or --task classifier."
        )
    if task == "causal" or (task is None and not is_labelled):
        sample = parse_sft_sample(record)
        if task and sample and not sample.messages:
            record.used.add("label")
        return PrivateRow(sample, None, owner, digests) if sample else None
    text = prompt_of(record, ("text", "sentence", *PROMPT_FIELDS)).strip()
    label = record.get("label")
    label = str(label).lower() if isinstance(label, bool) else record.text("label").strip()
    return PrivateRow(Sample(record.where, text=text), label, owner, digests)


def read_units(
    source: Data, user_field: str | None = None, task: Task | None = None, *, private: bool = True
) -> list[Unit]:
    user = field_name(user_field) if user_field else None
    is_open = private and task is None  # until a reply or a label shows the task

    def parse(record: Record) -> PrivateRow | None:
        nonlocal is_open
        row = _row(record, user, task)
        is_open = is_open and row is not None and not (row.label or row.sample.messages)
        return row

    def matters(name: str) -> bool:
        """Beside bare text any column may be the label, and a wrong run is never refunded."""
        return could_matter(name) or (is_open and name not in _ROW_NAMES)

    columns = (*COLUMNS, "label", "sentence")
    rows = read_documents(source, parse, columns, matters)
    if any(row.label for row in rows):
        bare = (row.sample.where for row in rows if row.label is None)
        refuse_all([f"{where}: other rows have a 'label', and this has none." for where in bare])
        refuse_lookalikes((str(row.label), row.sample.where) for row in rows)
    if isinstance(source, str | PathLike) and Path(source).expanduser().is_dir():
        rows = _without_copies(rows)
    units: dict[object, Unit] = {}
    for row in rows:
        # Splitting one person in two would weaken their guarantee; merging two would not.
        key: object = row.user.casefold() if row.user else len(units)
        if not row.user and units and units[len(units) - 1][-1].sample.is_unfinished:
            key = len(units) - 1
        units.setdefault(key, []).append(replace(row, user=None) if row.user else row)
    return list(units.values())


def _without_copies(rows: Sequence[PrivateRow]) -> list[PrivateRow]:
    """A record that a second file of a folder repeats would have twice its share of ε."""
    kept = []
    most: Counter[object] = Counter()
    for _, own in groupby(rows, lambda row: row.sample.where.rpartition(":")[0]):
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
            f"{rare.sample.where}: this label is so rare that publishing it would tell of its "
            "rows. Give the list of labels, from public knowledge, as --labels."
        )


def check_labels(units: Sequence[Unit], labels: Sequence[str]) -> None:
    known = set(labels)
    odd = (row for unit in units for row in unit if row.label not in known)
    refuse_all(
        [
            f"{row.sample.where}: unknown label '{row.label}'. {suggestion(str(row.label), known)}"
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
    shared = (
        row.sample.where for unit in public for row in unit if private.intersection(row.digests)
    )
    refuse_all(
        [f"{at}: {flag} is read without noise, and this row {cause}. Remove it." for at in shared]
    )
