"""Parsers for JSON and YAML. Each yields (line, row), where a row may be a `Problem`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from tllm.ops.core.errors import first_line
from tllm.ops.core.storage.text_files import lines_of

MAX_LINE_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
TOO_LONG = f"longer than {MAX_LINE_CHARACTERS // 2**20} Mi characters"
_SAMPLED_LINES = 1000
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


@lru_cache(maxsize=2**16, typed=True)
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
    filled = list(islice(filter(None, map(str.strip, lines_of(text))), _SAMPLED_LINES))
    one_a_line = sum(line[0] == "{" and line[-1] in "}," for line in filled) * 2 >= len(filled)
    if filled and (filled[0][0] == "[" or (filled[0][0] == "{" and not one_a_line)):
        yield from _json_document(text)
        return
    for number, line in enumerate(map(str.strip, lines_of(text)), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            yield number, Problem(TOO_LONG)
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


def yaml_rows(text: str) -> Rows:
    """A YAML list, or one mapping a document. Every scalar stays text: `no`, `010`, `1e-5`."""
    import yaml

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
