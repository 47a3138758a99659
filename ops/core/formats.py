"""Parsers for the record formats. Each yields (line, row), where a row may be a `Problem`."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import yaml

from tllm.ops.core.errors import first_line

MAX_LINE_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
_HEADER_WITHIN = 30  # rows
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
_TOO_LONG = f"longer than {MAX_LINE_CHARACTERS // 2**20} Mi characters"
ANY_HEADER = "*"  # among the columns: the table's own headings are data too
UNNAMED = "(first column)"
_NUMBER = re.compile(r"[-+\d.,%eE\s]*\d[%\s]*")
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Problem:
    """Why a line could not be read."""

    cause: str


Rows = Iterator[tuple[int, Any]]


class Decimal(float):
    """A number that keeps its spelling, so that the target 1.10 does not become 1.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def field_name(header: object) -> str:
    """Fold the case and spacing of a column name or key."""
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key!r} appears twice")
        fields[key] = value
    return fields


_JSON = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_unique, strict=False)


def _json_value(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _JSON.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        ]
        if not nested:
            return value, end
        level = [item for items in nested for item in items]
    raise ValueError(_TOO_DEEP)


def _json_problem(error: ValueError) -> Problem:
    if isinstance(error, json.JSONDecodeError):
        curly = error.doc[error.pos : error.pos + 1] in {"\u201c", "\u201d", "'"}
        hint = '; JSON needs straight double quotes (")' if curly else ""
        return Problem(f"not valid JSON at column {error.colno}: {error.msg}{hint}")
    return Problem(first_line(error))


def json_rows(text: str) -> Rows:
    """JSON Lines, a JSON array, or indented objects one after another."""
    lines = [line.strip() for line in text.split("\n")]
    filled = [line for line in lines if line]
    one_a_line = sum(line[0] == "{" and line[-1] in "}," for line in filled) * 2 >= len(filled)
    if filled and (filled[0][0] == "[" or (filled[0][0] == "{" and not one_a_line)):
        yield from _json_document(text)
        return
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARACTERS:
            yield number, Problem(_TOO_LONG)
        elif line:
            try:
                value, end = _json_value(line, 0)
                if line[end:].strip() not in {"", ","}:
                    raise json.JSONDecodeError("text after the end of the record", line, end)
            except ValueError as error:
                value = _json_problem(error)
            yield number, value


def _json_document(text: str) -> Rows:
    def skip(index: int) -> int:
        space = _SPACE.match(text, index)
        return space.end() if space else index

    index = skip(0)
    in_array = text[index] == "["
    index = skip(index + in_array)
    line, counted = 1, 0
    while index < len(text) and not (in_array and text[index] == "]"):
        line, counted = line + text.count("\n", counted, index), index
        try:
            value, index = _json_value(text, index)
        except ValueError as error:
            yield getattr(error, "lineno", line), _json_problem(error)
            return
        yield line, value
        index = skip(index)
        index = skip(index + text.startswith(",", index))
    if in_array and text[index:].strip() != "]":
        cause = (
            "text after the closing ]" if text[index:] else "no closing ]; is the file cut short?"
        )
        yield text.count("\n", 0, index) + 1, Problem(cause)


def table_rows(text: str, columns: Collection[str]) -> Rows:
    """CSV or TSV. The header is the row, and the delimiter the one, that names most `columns`."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)

    def split(delimiter: str) -> Rows:
        # Tab-separated exports seldom quote, so there a stray quotation mark is just text.
        quoted = delimiter != "\t" or _quotes_are_valid(text)
        reader = csv.reader(
            io.StringIO(text),
            delimiter=delimiter,
            skipinitialspace=True,
            strict=True,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        while True:
            line = reader.line_num + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                too_long = "field limit" in str(error)
                yield line, Problem(_TOO_LONG if too_long else f"unbalanced quotes ({error})")

    def known(cells: list[str] | Problem) -> int:
        return 0 if isinstance(cells, Problem) else len(set(map(field_name, cells)) & set(columns))

    candidates = [
        (known(cells), -line, delimiter, cells)
        for delimiter in ",;\t|"
        for line, cells in islice(split(delimiter), _HEADER_WITHIN)
    ]
    if ANY_HEADER in columns and not any(candidate[0] for candidate in candidates):
        candidates += [guess for mark in ",;\t|" if (guess := _guess_header(split(mark), mark))]
    matches, line, delimiter, header = max(candidates, key=lambda candidate: candidate[:2])
    if not matches:
        yield (
            1,
            Problem(
                f"no header row found; expected columns such as {', '.join(list(columns)[:3])}"
            ),
        )
        return
    names = [field_name(cell) for cell in header]
    headings = [cell.strip() for cell in header]
    if ANY_HEADER in columns and not names[0]:  # a table's corner is often left empty
        headings[0] = UNNAMED
    if repeated := [name for name in names if name and names.count(name) > 1]:
        yield -line, Problem(f"the column {repeated[0]!r} appears twice")
        return
    for number, cells in split(delimiter):
        if number <= -line:
            continue
        if isinstance(cells, Problem):
            yield number, cells
        elif any(cell.strip() for cell in cells[len(names) :]):
            cause = f"{len(cells)} fields under {len(names)} columns; quote text with {delimiter!r}"
            yield number, Problem(cause)
        elif any(cell.strip() for cell in cells) and cells != header:
            yield number, {name: cell for name, cell in zip(headings, cells, strict=False) if name}


def _guess_header(rows: Rows, delimiter: str) -> tuple[int, int, str, list[str]] | None:
    """The first row with most of its cells filled, and how many cells lie in order beneath it."""
    read = [(line, cells) for line, cells in islice(rows, 200) if not isinstance(cells, Problem)]
    filled = [(line, cells, sum(bool(cell.strip()) for cell in cells[1:])) for line, cells in read]
    filled = [row for row in filled if row[2] and not row[1][0].startswith("#")]
    if not filled:
        return None
    typical = sorted(count for *_, count in filled)[len(filled) // 2]
    line, header, _ = next(row for row in filled if row[2] > typical / 2)
    beneath = [cells for at, cells, _ in filled if at > line and len(cells) == len(header)]
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cells in beneath for cell in cells)
    return numbers, -line, delimiter, header


def _quotes_are_valid(text: str) -> bool:
    try:
        for _ in csv.reader(io.StringIO(text), delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def yaml_rows(text: str) -> Rows:
    """A YAML list, or one mapping a document. Every scalar stays text: `no`, `010`, `1e-5`."""
    events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    anchors: dict[str, Any] = {}
    line = 1

    def children(depth: int) -> Rows:
        for event in events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield _line(event), build(event, depth + 1)

    def build(event: Any, depth: int) -> Any:
        nonlocal line
        line = _line(event)
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"unknown alias *{event.anchor}")
            return anchors[event.anchor]
        if isinstance(event, yaml.ScalarEvent):
            value: Any = event.value
        else:
            value = [child for _, child in children(depth)]
        if isinstance(event, yaml.MappingStartEvent):
            if not all(isinstance(key, str) for key in value[::2]):
                raise ValueError("a key must be plain text; quote text that starts with { or [")
            value = _unique(list(zip(value[::2], value[1::2], strict=True)))
            if isinstance(value.get("<<"), dict):
                value = value.pop("<<") | value
        if event.anchor:
            anchors[event.anchor] = value
        return value

    try:
        for event in events:
            if isinstance(event, yaml.SequenceStartEvent):
                yield from children(0)
            elif isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                yield _line(event), build(event, 0)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        yield (mark.line + 1 if mark else line), Problem(f"not valid YAML: {error.problem}")
    except (ValueError, yaml.YAMLError) as error:
        yield line, Problem(first_line(error))


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
