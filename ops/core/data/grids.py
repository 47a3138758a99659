"""Rows from a grid of cells, as in CSV and TSV: find its delimiter and its header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from tllm.ops.core.data import formats
from tllm.ops.core.data.formats import TOO_LONG, Problem, Rows, field_name
from tllm.ops.core.storage.text_files import lines_of

ANY_HEADER = "*"  # among the columns: the table's own headings are data too
UNNAMED = "(first column)"
DELIMITERS = ",;\t|"
HEADER_WITHIN = 30  # rows
_NUMBER = re.compile(r"[-+\d.,%eE\s]*\d[%\s]*")

Grid = Iterator[tuple[int, list[str] | Problem]]


class Cells(dict[str, str]):
    """A table's row. Only there does a string stand for a list, since a cell can hold no other."""


def split(text: str, delimiter: str) -> Grid:
    csv.field_size_limit(formats.MAX_LINE_CHARACTERS)
    # Tab-separated exports seldom quote, so there a stray quotation mark is just text.
    quoted = delimiter != "\t" or ("\t" in text and _quotes_are_valid(text))
    reader = csv.reader(
        lines_of(text),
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
            yield line, Problem(TOO_LONG if too_long else f"unbalanced quotes ({error})")


def _quotes_are_valid(text: str) -> bool:
    try:
        for _ in csv.reader(lines_of(text), delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def head(grid: Grid, count: int = HEADER_WITHIN) -> list[tuple[int, list[str]]]:
    return [(line, cells) for line, cells in islice(grid, count) if not isinstance(cells, Problem)]


def find_header(grid: Grid, columns: Collection[str]) -> tuple[tuple[int, int], int] | None:
    """How well the best row serves as a header, and its line. It names the most `columns`."""
    rows, wanted = head(grid, 200), set(columns)
    named = [(len(wanted & set(map(field_name, cells))), -at) for at, cells in rows[:HEADER_WITHIN]]
    count, line = max(named, default=(0, 0))
    if count:
        return (count, line), -line
    guess = _guess_header(rows) if ANY_HEADER in columns else None
    return guess and ((0, guess[0]), guess[1])


def _guess_header(rows: list[tuple[int, list[str]]]) -> tuple[int, int] | None:
    """How many numbers lie in order beneath the first row that is mostly filled, and its line."""
    filled = [(line, cells, sum(bool(cell.strip()) for cell in cells[1:])) for line, cells in rows]
    filled = [row for row in filled if row[2] and not row[1][0].startswith("#")]
    if not filled:
        return None
    typical = sorted(count for *_, count in filled)[len(filled) // 2]
    line, header, _ = next(row for row in filled if row[2] > typical / 2)
    beneath = [cells for at, cells, _ in filled if at > line and len(cells) == len(header)]
    return sum(bool(_NUMBER.fullmatch(cell)) for cells in beneath for cell in cells), line


def no_header(columns: Collection[str]) -> Problem:
    return Problem(
        f"no header row found; expected columns such as {', '.join(list(columns)[:3])}. "
        "Name yours with --column ROLE=NAME."
    )


def table_rows(text: str, columns: Collection[str]) -> Rows:
    """CSV or TSV, with the delimiter that gives the best header."""
    found = [(h, mark) for mark in DELIMITERS if (h := find_header(split(text, mark), columns))]
    if not found:
        return iter([(1, no_header(columns))])
    (_, line), delimiter = max(found, key=lambda pair: pair[0][0])
    return grid_rows(split(text, delimiter), line, f"; quote text with {delimiter!r}")


def _trimmed(cell: str) -> str:
    """Stray spaces cannot be seen in a spreadsheet. Lines and indentation are data."""
    return cell if "\n" in cell or cell.startswith(("  ", "\t")) else cell.strip(" ")


def grid_rows(grid: Grid, header_line: int, remedy: str = "") -> Rows:
    header = next(cells for line, cells in grid if line == header_line)
    assert not isinstance(header, Problem)
    headings = [cell.strip() or f"(column {at})" for at, cell in enumerate(header, 1)]
    headings[0] = header[0].strip() or UNNAMED  # a table's corner is often left empty
    name, count = Counter(map(field_name, headings)).most_common(1)[0]
    if count > 1:
        yield header_line, Problem(f"the column {name!r} appears twice")
        return
    for line, cells in grid:
        if isinstance(cells, Problem):
            yield line, cells
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield line, Problem(f"{len(cells)} fields under {len(header)} columns{remedy}")
        elif any(cell.strip() for cell in cells) and cells != header:
            each = zip(headings, header, map(_trimmed, cells), strict=False)
            yield line, Cells({key: cell for key, named, cell in each if cell or named.strip()})
