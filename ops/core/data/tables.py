"""A table whose first column names the rows, and whose other columns may hold numbers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tllm.ops.core.data.formats import field_name
from tllm.ops.core.data.numbers import doubt_about, parse_number
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.unused import is_index
from tllm.ops.core.errors import InputError, refuse_all, suggestion
from tllm.ops.core.progress import warn
from tllm.ops.core.reading import read_options

_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014"}
_COUNTERS = {"id", "#", "no", "no.", "row", "idx"}
_DECIMAL_COMMA = re.compile(r"\d,(\d{1,2}|\d{4,})\b")
_TOTALS = {"total", "totals", "grand total", "sum", "average", "avg", "mean", "median"}


def _is_missing(value: object) -> bool:
    return value is None or str(value).strip().lower() in _MISSING


def whole(record: Record) -> Record:
    """A row that is kept as it is, for `find_columns` to choose among its fields."""
    record.used.update(record.fields)
    return record


def cell(record: Record, heading: str) -> float | None:
    """None if it is empty, or holds a mark such as n/a."""
    name = field_name(heading)
    return None if _is_missing(record.get(name)) else record.number(name)


@dataclass(frozen=True)
class Columns:
    label: str  # the folded name of the column that names the rows; it may be absent
    numeric: list[str]  # as they were written
    ignored: list[str]


def _numbers_rows(records: Sequence[Record], name: str) -> bool:
    """Whether the column is an index, such as pandas writes."""
    if not is_index(name) and name not in _COUNTERS:
        return False
    return all(str(record.fields.get(name, "")).strip().isdecimal() for record in records)


def _check_marks(records: Sequence[Record], names: Sequence[str]) -> None:
    """Beside decimal commas, the point in 1.287 may well set off thousands."""
    cells = [(r, value) for r in records for n in names if isinstance(value := r.get(n), str)]
    if read_options().decimal is None and any(_DECIMAL_COMMA.search(text) for _, text in cells):
        refuse_all(
            [f"{r.where}: {doubt}" for r, text in cells if (doubt := doubt_about(text, "."))]
        )


def _label(
    records: Sequence[Record],
    headings: Mapping[str, str],
    labels: Sequence[str],
    chosen: Sequence[str],
    indexes: Sequence[str],
) -> str:
    """A known heading, or else the first column, unless that holds scores."""
    if known := [name for name in labels if name in headings]:
        return known[0]
    first = next(iter(headings), labels[0])
    numbers = [parse_number(str(record.get(first))) for record in records]
    fractions = None not in numbers and any(number and number % 1 for number in numbers)
    if indexes and any(number is not None for number in numbers):
        return indexes[0]
    if fractions or first in map(field_name, chosen):
        return labels[0]
    if None not in numbers and not chosen:
        warn(f"The column '{headings[first]}' is taken to name the rows, and not as scores.")
    return first


def without_totals(records: Sequence[Record]) -> Sequence[Record]:
    """A spreadsheet often ends in rows that sum the others up."""
    kept = list(records)
    while (
        len(kept) > 1
        and str(next(iter(kept[-1].fields.values()), "")).strip(" :").lower() in _TOTALS
    ):
        warn(f"{kept.pop().where}: this row looks like a total, so it is left out.")
    return kept


def find_columns(
    records: Sequence[Record], labels: Sequence[str], chosen: Sequence[str], flag: str
) -> Columns:
    """Unless the user has `chosen`, every column that holds mostly numbers is taken."""
    headings = {field_name(h): str(h).strip() for record in records for h in record.headings}
    kept = {*map(field_name, chosen), *labels}
    indexes = [name for name in headings if name not in kept and _numbers_rows(records, name)]
    headings = {name: heading for name, heading in headings.items() if name not in indexes}
    label = _label(records, headings, labels, chosen, indexes)
    headings.pop(label, None)

    def is_numeric(name: str) -> bool:
        filled = [value for r in records if not _is_missing(value := r.get(name))]
        return 2 * sum(parse_number(str(value)) is not None for value in filled) >= len(filled)

    for name in chosen:
        if field_name(name) not in headings:
            raise InputError(
                f"--{flag}: no column is {name!r}. {suggestion(name, headings.values())}"
            )
    taken = list(dict.fromkeys(map(field_name, chosen))) or list(filter(is_numeric, headings))
    if not taken:
        raise records[0].refusal("no column holds numbers. Give a name, and then scores.")
    _check_marks(records, taken)
    scored = set(taken)
    ignored = [heading for name, heading in headings.items() if name not in scored]
    if ignored and not chosen:
        warn(f"Not used, since they hold no scores: {', '.join(map(repr, ignored[:8]))}.")
    return Columns(label, [headings[name] for name in taken], ignored)


def spreadsheet_text(text: str) -> str:
    """So that a spreadsheet does not take a user's text for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
