"""From a file, a folder, standard input or the hub to numbered rows. Content tells the format."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from tllm.ops.core.data import grids
from tllm.ops.core.data.formats import Rows, field_name, json_rows, yaml_rows
from tllm.ops.core.data.markdown import blocks, is_table_of, markdown_rows
from tllm.ops.core.data.workbooks import is_workbook, workbook_rows
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.progress import warn
from tllm.ops.core.reading import Format, read_options
from tllm.ops.core.settings import Place
from tllm.ops.core.storage import hub, text_files
from tllm.ops.core.storage.text_files import decoded_pieces, read_bytes, source_name, too_large

Page = Callable[[str, Collection[str]], Rows | None]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".yaml", ".yml"], "yaml"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
}
_OTHER_SUFFIXES = {".txt", ".md", ".rst", ".text", ".parquet", ".xlsx"}
_HEAD = 2**16  # characters that tell the format
_JSON = re.compile(r'[\s\[]*\{\s*"')
# A JSON array of strings, which the end of the head may cut anywhere.
_STRINGS = re.compile(r'\[(?:\s*"(?:[^"\\]|\\.)*(?:"(?:\s*,)?|\\?\Z))+\s*(?:\]\s*)?')
_YAML = re.compile(r"---|-\s|\w+: *\n|(\w+: .*\n){2}")
_HEADING_WORDS, _TITLE_ROWS = 3, 3


class Prose(dict[str, str]):
    """Plain text, as a row with a `text` field."""

    is_unfinished = False  # a huge text goes on in the next row


def _suffix(name: str) -> str:
    return Path(name.partition("?")[0].lower().removesuffix(".gz")).suffix


def _start(text: str) -> str:
    return re.sub(r"(?m)^#.*$", "", text[:_HEAD]).lstrip()


def _format(text: str, name: str, columns: Collection[str]) -> Format:
    """Of text that must hold records. A suffix that its content belies does not count."""
    start, stated = _start(text), _FORMATS.get(_suffix(name))
    if _JSON.match(start):
        return "yaml" if stated == "yaml" else "json"
    if start.startswith(("{", "[")):
        return stated or "json"
    if stated == "table" or (stated and _is_table(text, columns)):
        return "table"
    return stated or ("yaml" if _YAML.match(start) else "table")


def _is_table(text: str, columns: Collection[str]) -> bool | None:
    """None if it could as well be prose."""
    doubtful = False
    for mark in grids.DELIMITERS:
        grid = grids.head(grids.split(text[:_HEAD], mark))
        rows = [cells for _, cells in grid if any(map(str.strip, cells))]
        for at, cells in enumerate(rows):
            if any(len(cell.split()) > _HEADING_WORDS for cell in cells):
                continue
            known = len(set(map(field_name, cells)) & set(columns))
            if len(cells) == 1:
                if at == 0 and field_name(cells[0]) == "text":
                    return True
            elif known and (at == 0 or (known > 1 and at <= _TITLE_ROWS)):
                return True
            elif known > 1 or ((known or at == 0) and _is_even(rows[at:])):
                doubtful = True
    return None if doubtful else False


def _is_even(rows: list[list[str]]) -> bool:
    """The last row of a file's head may be cut short."""
    return len(rows) > 1 and len({len(cells) for cells in rows[: max(len(rows) - 1, 2)]}) == 1


def _is_prose(text: str, name: str, columns: Collection[str]) -> bool:
    start, stated = _start(text), read_options().format
    # --format may be meant for another of the command's files, so plain signs of records win.
    if _suffix(name) in _FORMATS or (_JSON.match(start) and _suffix(name) not in _OTHER_SUFFIXES):
        return False
    if stated:
        return stated == "text"
    key = re.match(r"(?:---\s*)?- +\{?(\w+):", start)
    if _JSON.match(start) or _STRINGS.fullmatch(start) or (key and field_name(key[1]) in columns):
        return False
    if markdown_rows(start, columns):
        alone = all(is_table_of(b, columns) or b.kind == "heading" for b in blocks(text[:_HEAD]))
        is_table: bool | None = alone or None
    else:
        is_table = _is_table(text, columns)
    if is_table is None:
        raise InputError(
            f"{name} could be prose or a table. Say which, with --format text or --format table."
        )
    return not is_table


def _text_rows(text: str, name: str, columns: Collection[str], page: Page | None) -> Rows:
    if not text or text.isspace():
        return iter(())
    stated = (
        None if _suffix(name) in _FORMATS or _JSON.match(_start(text)) else read_options().format
    )
    is_free = stated == "text" or not (stated or _suffix(name) in _FORMATS)
    if is_free and page and (rows := page(text, columns)):
        return rows
    kind = _format(text, name, columns) if stated in {None, "text"} else stated
    is_structured = kind == "json" or _FORMATS.get(_suffix(name)) == "yaml"
    if not is_structured and (rows := markdown_rows(text, columns)):
        return rows
    if kind == "table":
        return grids.table_rows(text, columns)
    return json_rows(text) if kind == "json" else yaml_rows(text)


def _prose_rows(pieces: Iterator[str]) -> Rows:
    line = 1
    for piece, following in pairwise(chain(pieces, [""])):
        row = Prose(text=piece)
        row.is_unfinished = bool(following)
        yield line, row
        line += piece.count("\n")


def _content_rows(
    data: bytes, name: str, columns: Collection[str], page: Page | None, prose: bool
) -> Rows:
    if data.startswith(b"PAR1"):
        return enumerate(_parquet_rows(data, name), 1)
    if is_workbook(data):
        return workbook_rows(data, name, columns)
    pieces = decoded_pieces(data, name, read_options().encoding)
    first = next(pieces, "")
    if prose and _is_prose(first, name, columns):
        return _prose_rows(chain([first], pieces))
    return _text_rows("".join([first, *pieces]), name, columns, page)


def source_rows(
    source: Place, columns: Collection[str], page: Page | None = None, *, prose: bool = False
) -> Rows:
    """With `prose`, text that holds no records is one record with a `text` field."""
    name = source_name(source)
    if not name.startswith("hf://"):
        return _content_rows(read_bytes(source), name, columns, page, prose)
    place = hub.parse_dataset(name)
    if place.file is None:
        return enumerate(hub.dataset_rows(place), 1)
    return islice(_content_rows(hub.dataset_file(place), name, columns, page, prose), place.rows)


def _parquet_rows(data: bytes, name: str) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        groups = (file.metadata.row_group(i) for i in range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > text_files.MAX_FILE_BYTES:
            raise too_large(name)
        size = 0
        for batch in file.iter_batches(batch_size=64):
            size += batch.nbytes  # dictionary encoding hides repeated values from the metadata
            if size > text_files.MAX_FILE_BYTES:
                raise too_large(name)
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name}: damaged Parquet file ({first_line(error)}).") from error


def files_of(source: Place) -> list[Place]:
    """A folder's files of text or records, or else the source itself."""
    if source == "-" or not (folder := Path(source).expanduser()).is_dir():
        return [source]
    known, files = {*_OTHER_SUFFIXES, *_FORMATS}, text_files.visible_files(folder)
    if others := [path.name for path in files if _suffix(path.name) not in known]:
        warn(f"{source}: {len(others)} file(s) of other kinds were not read, such as {others[0]}.")
    return [path for path in files if _suffix(path.name) in known]
