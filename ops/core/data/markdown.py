"""Markdown as a flat list of blocks, and its tables as rows."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tllm.ops.core.data.formats import Problem, Rows, field_name
from tllm.ops.core.data.grids import Cells

if TYPE_CHECKING:
    from markdown_it.token import Token

_RULER = re.compile(r"(?m)^(?=.*-)(?=.*\|)[ \t\u00a0:|-]+$")


@dataclass(frozen=True)
class MarkdownBlock:
    """A heading, a table, or any other top-level block."""

    kind: Literal["heading", "table", "paragraph", "other"]
    line: int
    source: list[str]  # its lines as written
    level: int = 0  # of a heading
    cells: list[list[str]] = field(default_factory=list)  # by row, without emphasis


def _plain(inline: "Token") -> str:
    """Links keep their addresses, and <br> is a line break."""
    parts, address = list[str](), ""
    for token in inline.children or []:
        if token.type == "link_open" and token.markup != "autolink":
            address = str(token.attrGet("href"))
        elif token.type == "link_close":
            shown = parts and address.removeprefix("mailto:") == parts[-1]
            parts, address = [*parts, f" ({address})" * bool(address and not shown)], ""
        elif token.type.endswith("break") or re.fullmatch(r"<br ?/?>", token.content):
            parts.append("\n")
        elif token.content:
            parts.append(token.content)
    return "".join(parts)


def blocks(text: str) -> Iterator[MarkdownBlock]:
    # Pasted pages have no-break spaces, after which Markdown would see no heading or table.
    from markdown_it import MarkdownIt

    text = text.replace("\u00a0", " ")
    lines, cells = text.split("\n"), list[list[str]]()
    for token in MarkdownIt("commonmark").enable("table").parse(text):
        if token.level == 0 and token.nesting >= 0:
            first, cells = token, []
        if token.type == "tr_open" or (token.type == "inline" and first.type != "table_open"):
            cells.append([])
        if token.type == "inline":
            cells[-1].append(_plain(token))
        if token.level == 0 and token.nesting <= 0 and first.map and first.type != "hr":
            start, source = first.map[0] + 1, lines[slice(*first.map)]
            match first.type:
                case "heading_open":
                    yield MarkdownBlock("heading", start, source, int(first.tag[1]), cells)
                case "table_open":
                    yield MarkdownBlock("table", start, source, cells=cells)
                case "paragraph_open":
                    yield MarkdownBlock("paragraph", start, source, cells=cells)
                case _:
                    yield MarkdownBlock("other", start, source, cells=cells)


def is_table_of(block: MarkdownBlock, columns: Collection[str]) -> bool:
    return block.kind == "table" and any(field_name(cell) in columns for cell in block.cells[0])


def block_rows(table: MarkdownBlock) -> Rows:
    header, *body = table.cells
    if len(set(header)) < len(header):
        yield table.line, Problem("a column appears twice")
        return
    for offset, cells in enumerate(body, 2):  # the header and its ruler come first
        # Markdown drops surplus cells, which here would cut a value short.
        if len(re.split(r"(?<!\\)\|", table.source[offset].strip().strip("|"))) > len(header):
            yield table.line + offset, Problem(r"more cells than columns; write | in text as \|")
        elif any(cells):
            yield table.line + offset, Cells(zip(header, cells, strict=True))


def markdown_rows(text: str, columns: Collection[str]) -> Rows | None:
    """The rows of every table that has some of the columns, or None if there is no such table."""
    tables = [b for b in blocks(text) if is_table_of(b, columns)] if _RULER.search(text) else []
    return (row for table in tables for row in block_rows(table)) if tables else None
