"""The one record reader: any source to checked records, with all problems told at once."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, TypeVar

from tllm.ops.core.data.formats import field_name
from tllm.ops.core.data.grids import Cells
from tllm.ops.core.data.record import Record, UnfitDataError, make_record
from tllm.ops.core.data.sources import Page, Prose, files_of, source_rows
from tllm.ops.core.data.unused import Matters, apart_from, could_matter, is_index, report_unused
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.progress import warn
from tllm.ops.core.reading import read_options
from tllm.ops.core.settings import Data, Place
from tllm.ops.core.storage.provenance import note_record
from tllm.ops.core.storage.text_files import source_name

T = TypeVar("T")

_ENOUGH_PROBLEMS = 1000


def _roles() -> dict[str, str]:
    """What --column gave: a column's folded name, by role."""
    return {field_name(r): field_name(name) for r, name in read_options().columns.items()}


def read_records(
    source: Data,
    parse: Callable[[Record], T],
    columns: Collection[str],
    page: Page | None = None,
    *,
    matters: Matters = could_matter,
    name: str = "data",
) -> list[T]:
    """Parse every record of a file, `-`, `hf://name`, or mappings in memory, which have a `name`.

    `columns` identifies a table's header. `page` gets the first try at a file whose name tells no
    format. A field that `parse` does not use is named, and refused if it `matters`.
    """
    columns = (*columns, *_roles().values())
    if isinstance(source, str | PathLike):
        rows = source_rows(source, columns, page)
        return _parse_rows(rows, source_name(source), parse, columns, matters)
    return _parse_rows(enumerate(source, 1), name, parse, columns, matters)


def _parse_rows(
    rows: Iterable[tuple[int, Any]],
    name: str,
    parse: Callable[[Record], T],
    columns: Collection[str],
    matters: Matters,
) -> list[T]:
    parsed: list[T] = []
    problems: list[str] = []
    unused: dict[str, str] = {}
    roles, given = _roles(), set[str]()
    for where, row in _placed(rows, name, columns):
        try:
            parsed.append(parse(record := _record(row, where, roles)))
            note_record(name, {**record.fields, **record.meant})
            given.update(record.chosen)
            for field in record.unused():
                unused.setdefault(field, where)
        except UnfitDataError:
            raise
        except InputError as error:
            problems.append(str(error))
            if len(problems) >= _ENOUGH_PROBLEMS:
                break
    refuse_all(problems)
    if not parsed:
        wanted = ", ".join(list(columns)[:2])
        raise InputError(f"{name}:1: the file holds no records. Add rows with the fields {wanted}.")
    for role in roles.keys() - given:
        warn(f"{name} has no column '{roles[role]}', so --column {role} does not apply to it.")
    report_unused(name, {f: at for f, at in unused.items() if not is_index(f)}, matters)
    return parsed


def _placed(
    rows: Iterable[tuple[int, Any]], name: str, columns: Collection[str]
) -> Iterator[tuple[str, Any]]:
    previous, known = None, set(columns)
    for count, (line, row) in enumerate(rows, 1):
        # A document such as {"facts": [...]} only wraps its records.
        if isinstance(row, dict) and known.isdisjoint(map(field_name, row)):
            lists = [
                v for v in row.values() if isinstance(v, list) and v and isinstance(v[0], dict)
            ]
            if len(lists) == 1:
                yield from ((f"{name}:{line} (item {i})", x) for i, x in enumerate(lists[0], 1))
                continue
        # A whole JSON array may stand on one line.
        yield f"{name}:{line}" + f" (item {count})" * (line == previous), row
        previous = line


def _record(row: Any, where: str, roles: Mapping[str, str]) -> Record:
    record = make_record(row, where)
    if isinstance(row, Cells):
        record = replace(record, is_cells=True)
    elif isinstance(row, Prose):
        record = replace(record, is_prose=True, is_unfinished=row.is_unfinished)
    if given := {role: name for role, name in roles.items() if name in record.fields}:
        taken = {*given, *given.values()}
        fields = {name: value for name, value in record.fields.items() if name not in taken}
        fields |= {role: record.fields[name] for role, name in given.items()}
        headings = [*given, *(h for h in record.headings if field_name(h) not in taken)]
        record = replace(record, fields=fields, headings=headings, chosen=given.keys())
    return record


def _named(rows: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """In a list of strings, each is a `text`. A string among records stays a mistake."""
    are_texts = True
    for line, row in rows:
        are_texts = are_texts and isinstance(row, str)
        yield line, {"text": row} if are_texts else row


def read_documents(
    source: Data,
    parse: Callable[[Record], T | None],
    columns: Collection[str],
    matters: Matters = could_matter,
) -> list[T]:
    """As `read_records`, but also a folder, plain text or a list of strings.

    Such text is a record with a `text` field. A row is skipped if `parse` gives None. Corpora often
    keep blank rows between documents, so one with only an empty `text` is skipped too.
    """
    columns = (*columns, *_roles().values())

    def parse_filled(record: Record) -> T | None:
        return None if "text" in record.fields and not record.has(*columns) else parse(record)

    if isinstance(source, str | PathLike):
        name = source_name(source)
        files = ((source_rows(f, columns, prose=True), source_name(f)) for f in files_of(source))
    else:
        name = "data"
        files = ((enumerate(rows, 1), name) for rows in [source])
    parsed = (_parse_rows(_named(x), file, parse_filled, columns, matters) for x, file in files)
    if not (documents := [item for items in parsed for item in items if item is not None]):
        raise InputError(
            f"{name}: no text found. Give a text file, or records with a 'text' field."
        )
    return documents


def read_texts(source: Place) -> list[str]:
    """Documents from a text file, a folder of them, or records with a `text` field."""
    return read_documents(source, lambda record: record.text("text"), ["text"], apart_from("label"))
