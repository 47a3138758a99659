"""Rows grouped into the units that privacy protects. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from tllm.ops.core.records import Record, parse_rows, read_documents
from tllm.ops.dp_tune.settings import Task


@dataclass(frozen=True)
class Row:
    passage: Passage
    label: str | None = None
    user: str | None = None


Unit = list[Row]  # one record, or all of one user's


def read_units(source: Data, user_field: str | None = None) -> list[Unit]:
    user = field_name(user_field) if user_field else None
    columns = (*COLUMNS, "label", "sentence")

    def parse(record: Record) -> Row:
        owner = record.text(user).strip() if user else None
        if "label" not in record.fields:
            return Row(parse_passage(record), None, owner)
        text = record.text("text", "sentence", *PROMPT_FIELDS).strip()
        label = record.get("label")
        label = str(label).lower() if isinstance(label, bool) else record.text("label").strip()
        return Row(Passage(record.where, text=text), label, owner)

    if isinstance(source, str | PathLike):
        rows = read_documents(source, parse, columns)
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

    def contents(units: Sequence[Unit]) -> set[str]:
        return {str((row.passage.text, row.passage.messages)) for unit in units for row in unit}

    shown = contents(public)
    if 2 * len(shown & contents(private)) > len(shown):
        raise InputError(f"{flag} is read without noise, and repeats --data. Give public rows.")
