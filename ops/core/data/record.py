"""One row of a user's data, which remembers the fields that were used."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from unicodedata import normalize

from tllm.ops.core.data.formats import Problem, field_name, json_rows
from tllm.ops.core.data.numbers import doubt_about, parse_number
from tllm.ops.core.errors import InputError
from tllm.ops.core.reading import read_options

_TRUTHS = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(
    ["false", "no", "0", "0.0"], False
)


class UnfitDataError(InputError):
    """One row shows that the whole file is of the wrong kind, so it is said only once."""


@dataclass(frozen=True)
class Record:
    """One row, with folded field names, and the `file:line` that it came from."""

    fields: Mapping[str, Any]
    where: str
    headings: Iterable[object] = ()  # the field names as they were written
    is_cells: bool = False  # from a table
    is_prose: bool = False  # from plain text
    is_unfinished: bool = False  # its text goes on in the next record
    chosen: Collection[str] = ()  # roles that --column gave, which win over their aliases
    used: set[str] = field(default_factory=set)
    parts: list[tuple[str, "Record"]] = field(default_factory=list)  # records within its fields
    meant: dict[str, Any] = field(default_factory=dict)  # what `restated` was given

    def with_fields(self, fields: Mapping[str, Any]) -> "Record":
        """The same row with more or other fields. What is used of it counts for this one."""
        return replace(self, fields={**self.fields, **fields})

    def restated(self, **fields: Any) -> "Record":
        """With its own words under the usual names, by which provenance then knows it too."""
        self.meant.update(fields)
        return self.with_fields(fields)

    def unused(self) -> Iterator[str]:
        yield from (n for n, v in self.fields.items() if n not in self.used and not _blank(v))
        yield from (f"{name}.{inner}" for name, part in self.parts for inner in part.unused())

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def get(self, *names: str) -> Any:
        """The first of the fields that is filled in, or None. Only that one counts as used."""
        if chosen := [name for name in self.chosen if name in names]:
            self.used.update(names)
            names = tuple(chosen)
        for name in names:
            if name in self.fields and not _blank(self.fields[name]):
                self.used.add(name)
                return self.fields[name]
        return None

    def has(self, *names: str) -> bool:
        """Whether any is filled in. Asking is no use of it."""
        return any(name in self.fields and not _blank(self.fields[name]) for name in names)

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
            f"'{names[0]}' is missing. Fields found: {', '.join(self.fields)[:200]}. "
            f"If one of them is it, give --column {names[0]}=NAME."
        )

    def label(self) -> str | int | None:
        """The `id` that is passed through to a row of output."""
        value = self.get("id")
        return value if isinstance(value, int) else self.optional_text("id")

    def texts(self, *names: str) -> list[str]:
        """An optional list. A cell holds a JSON list, or items set off by | or line breaks."""
        value = self.get(*names)
        is_cell = self.is_cells and isinstance(value, str)
        if is_cell and re.match(r"""\s*\[\s*["'\]]""", value):
            value = [item for _, item in json_rows(value)]
            if problems := [item.cause for item in value if isinstance(item, Problem)]:
                raise self.refusal(f"'{names[0]}' is {problems[0]}")
        elif is_cell:
            value = re.split(r"[|\n]", value)
        items = value if isinstance(value, list) else [value]
        return [self.as_text(item, names[0]) for item in items if not _blank(item)]

    def number(self, name: str) -> float:
        """A required number. A cell may have a decimal comma or a percent sign."""
        value = self.get(name)
        text = str(int(value)) if isinstance(value, bool) else self.text(name)
        mark = read_options().decimal if isinstance(value, str) else "point"
        if mark is None and (doubt := doubt_about(text)):
            raise self.refusal(f"'{name}': {doubt}")
        if (number := parse_number(text, mark)) is None:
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
        return [self.part(name, item) for item in value]

    def part(self, name: str, row: Any) -> "Record":
        """A record within the field `name`, whose unused fields are named too."""
        self.parts.append((name, part := make_record(row, self.where)))
        return part


def _blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and value != value)


def make_record(row: Any, where: str) -> Record:
    """With the fields that --ignore-column names left out."""
    if isinstance(row, Problem):
        raise InputError(f"{where}: {row.cause}")
    if not isinstance(row, Mapping):
        raise InputError(f"{where}: expected a record with named fields, not {type(row).__name__}.")
    if ignored := {field_name(n).rpartition(".")[2] for n in read_options().ignored}:
        row = {key: value for key, value in row.items() if field_name(key) not in ignored}
    fields = {field_name(key): value for key, value in row.items()}
    if len(fields) < len(row):
        raise InputError(f"{where}: two field names differ only in case or spacing. Remove one.")
    return Record(fields, where, row.keys())
