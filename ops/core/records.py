"""The one record reader: any source to checked records, with all problems told at once."""

import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize

from tllm.ops.core import text_files
from tllm.ops.core.errors import InputError, first_line, refuse_all
from tllm.ops.core.formats import Problem, Rows, field_name, json_rows, table_rows, yaml_rows
from tllm.ops.core.hub import dataset_rows
from tllm.ops.core.markdown import markdown_rows
from tllm.ops.core.numbers import parse_number
from tllm.ops.core.provenance import note_record
from tllm.ops.core.text_files import Source, decode, read_bytes, source_name, too_large

T = TypeVar("T")
Page = Callable[[str, Collection[str]], Rows | None]

_FORMATS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".yaml", ".yml"], "yaml"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
}
_PROSE_SUFFIXES = {".txt", ".md", ".rst", ".text"}
_ENOUGH_PROBLEMS = 1000
_TRUTHS = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(
    ["false", "no", "0", "0.0"], False
)


@dataclass(frozen=True)
class Record:
    """One row, with folded field names, and the `file:line` that it came from."""

    fields: Mapping[str, Any]
    where: str
    headings: Iterable[object] = ()  # the field names as they were written

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def get(self, *names: str) -> Any:
        """The first of the fields that is filled in, or None."""
        values = (self.fields.get(name) for name in names)
        return next((v for v in values if not _blank(v)), None)

    def as_text(self, value: Any, name: str) -> str:
        """A scalar as the text that was written. Accents take their composed form."""
        if isinstance(value, bool | dict | list | bytes):
            raise self.refusal(
                f"'{name}' must be text, not {type(value).__name__}. Put it in quotes."
            )
        text = str(value)
        if re.search("[\ud800-\udfff]", text):
            raise self.refusal(f"'{name}' holds half of a Unicode surrogate pair. Retype it.")
        return normalize("NFC", text)

    def optional_text(self, *names: str) -> str | None:
        value = self.get(*names)
        return None if value is None else self.as_text(value, names[0])

    def text(self, *names: str) -> str:
        """A required field; later names are aliases."""
        text = self.optional_text(*names)
        if text is not None:
            return text
        if present := [name for name in names if name in self.fields]:
            raise self.refusal(f"'{present[0]}' is empty. Fill it in, or remove the row.")
        raise self.refusal(
            f"'{names[0]}' is missing. Fields found: {', '.join(self.fields)[:200]}."
        )

    def label(self) -> str | int | None:
        """The `id` that is passed through to a row of output."""
        value = self.get("id")
        return value if isinstance(value, int) else self.optional_text("id")

    def texts(self, *names: str) -> list[str]:
        """An optional list. A cell holds a JSON list, or items set off by | or line breaks."""
        value = self.get(*names)
        if isinstance(value, str) and re.match(r"""\s*\[\s*["'\]]""", value):
            value = [item for _, item in json_rows(value)]
            if problems := [item.cause for item in value if isinstance(item, Problem)]:
                raise self.refusal(f"'{names[0]}' is {problems[0]}")
        elif isinstance(value, str):
            value = re.split(r"[|\n]", value)
        items = value if isinstance(value, list) else [value]
        return [self.as_text(item, names[0]) for item in items if not _blank(item)]

    def number(self, name: str) -> float:
        """A required number. A cell may have a decimal comma or a percent sign."""
        value = self.get(name)
        text = str(int(value)) if isinstance(value, bool) else self.text(name)
        if (number := parse_number(text)) is None:
            raise self.refusal(f"'{name}' must be a number, not {text[:40]!r}.")
        return number

    def truth(self, name: str) -> bool:
        """A required yes or no."""
        value = self.get(name)
        word = (str(value) if isinstance(value, bool) else self.text(name)).strip().lower()
        if word not in _TRUTHS:
            raise self.refusal(f"'{name}' must be true or false, not {word[:40]!r}.")
        return _TRUTHS[word]

    def records(self, name: str, fields: str) -> list["Record"]:
        """A required list of records. A cell holds it as JSON. `fields` words what each needs."""
        value = self.get(name)
        if isinstance(value, str):
            value = [item for _, item in json_rows(value)]
        if not value or not isinstance(value, list) or not all(isinstance(x, dict) for x in value):
            raise self.refusal(f"'{name}' must be a list of records with {fields}.")
        return [_record(item, self.where) for item in value]

    def messages(self, name: str) -> list[Mapping[str, str]]:
        """A conversation."""
        turns = self.records(name, "'role' and 'content'")
        return [
            {"role": t.text("role").strip().lower(), "content": t.text("content")} for t in turns
        ]


def _blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and value != value)


def read_records(
    source: Source, parse: Callable[[Record], T], columns: Collection[str], page: Page | None = None
) -> list[T]:
    """Parse every record of a file, `-` or `hf://name`. `columns` identifies a table's header.

    `page` gets the first try at a file whose name tells no format.
    """
    return parse_rows(_rows(source, columns, page), source_name(source), parse, columns)


def parse_rows(
    rows: Iterable[tuple[int, Any]],
    name: str,
    parse: Callable[[Record], T],
    columns: Collection[str],
) -> list[T]:
    """As `read_records`, for numbered rows that are already in memory."""
    parsed: list[T] = []
    problems: list[str] = []
    for where, row in _placed(rows, name, columns):
        try:
            parsed.append(parse(record := _record(row, where)))
            note_record(name, record.fields)
        except InputError as error:
            problems.append(str(error))
            if len(problems) >= _ENOUGH_PROBLEMS:
                break
    refuse_all(problems)
    if not parsed:
        wanted = ", ".join(list(columns)[:2])
        raise InputError(f"{name}:1: the file holds no records. Add rows with the fields {wanted}.")
    return parsed


def _placed(
    rows: Iterable[tuple[int, Any]], name: str, columns: Collection[str]
) -> Iterator[tuple[str, Any]]:
    previous = None
    for count, (line, row) in enumerate(rows, 1):
        # A document such as {"facts": [...]} only wraps its records.
        if isinstance(row, dict) and not any(field_name(key) in columns for key in row):
            lists = [
                v for v in row.values() if isinstance(v, list) and v and isinstance(v[0], dict)
            ]
            if len(lists) == 1:
                yield from ((f"{name}:{line} (item {i})", x) for i, x in enumerate(lists[0], 1))
                continue
        # A whole JSON array may stand on one line.
        yield f"{name}:{line}" + f" (item {count})" * (line == previous), row
        previous = line


def _record(row: Any, where: str) -> Record:
    if isinstance(row, Problem):
        raise InputError(f"{where}: {row.cause}")
    if not isinstance(row, Mapping):
        raise InputError(f"{where}: expected a record with named fields, not {type(row).__name__}.")
    fields = {field_name(key): value for key, value in row.items()}
    if len(fields) < len(row):
        raise InputError(f"{where}: two field names differ only in case or spacing. Remove one.")
    return Record(fields, where, row.keys())


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _rows(source: Source, columns: Collection[str], page: Page | None = None) -> Rows:
    name = source_name(source)
    if name.startswith("hf://"):
        return enumerate(dataset_rows(name), 1)
    return _content_rows(read_bytes(source), name, columns, page)


def _content_rows(
    data: bytes, name: str, columns: Collection[str], page: Page | None = None
) -> Rows:
    if data.startswith(b"PAR1"):
        return enumerate(_parquet_rows(data, name), 1)
    text = decode(data, name)
    if not text.strip():
        return iter(())
    kind = _FORMATS.get(_suffix(name))
    if kind is None and page and (rows := page(text, columns)):
        return rows
    kind = kind or _guess_format(text)
    if (
        kind != "json"
        and _FORMATS.get(_suffix(name)) != "yaml"
        and (rows := markdown_rows(text, columns))
    ):
        return rows
    if kind == "table":
        return table_rows(text, columns)
    return json_rows(text) if kind == "json" else yaml_rows(text)


def _guess_format(text: str) -> str:
    start = re.sub(r"(?m)^#.*$", "", text[:10_000]).lstrip()
    if start.startswith(("{", "[")):
        return "json"
    return "yaml" if re.match(r"---|-\s|\w+: *\n|(\w+: .*\n){2}", start) else "table"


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


def read_documents(
    source: Source, parse: Callable[[Record], T], columns: Collection[str]
) -> list[T]:
    """As `read_records`, but also a folder, or plain text: one record with a `text` field.

    Corpora often keep blank rows between documents, so a row with only an empty `text` is skipped.
    """
    name = source_name(source)

    def parse_filled(record: Record) -> list[T]:
        return [] if "text" in record.fields and record.get(*columns) is None else [parse(record)]

    def parsed(rows: Rows, place: str) -> list[T]:
        return [item for items in parse_rows(rows, place, parse_filled, columns) for item in items]

    if name.startswith("hf://"):
        documents = parsed(_rows(source, columns), name)
    else:
        files = _files_in(Path(source)) if source != "-" and Path(source).is_dir() else [source]
        documents = [
            document
            for file in files
            for document in parsed(_document_rows(file, columns), source_name(file))
        ]
    if not documents:
        raise InputError(
            f"{name}: no text found. Give a text file, or records with a 'text' field."
        )
    return documents


def read_texts(source: Source) -> list[str]:
    """Documents from a text file, a folder of them, or records with a `text` field."""
    return read_documents(source, lambda record: record.text("text"), ["text"])


def _files_in(folder: Path) -> list[Source]:
    known = _PROSE_SUFFIXES | set(_FORMATS) | {".parquet"}
    return [path for path in text_files.visible_files(folder) if _suffix(path.name) in known]


def _document_rows(source: Source, columns: Collection[str]) -> Rows:
    name, data = source_name(source), read_bytes(source)
    suffix = _suffix(name)
    looks_like_json = suffix not in _PROSE_SUFFIXES and re.match(rb'\W{0,8}\{\s*"', data)
    if suffix in _FORMATS or looks_like_json or data.startswith(b"PAR1"):
        return _content_rows(data, name, columns)
    return iter([(1, {"text": decode(data, name)})])
