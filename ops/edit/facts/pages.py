"""Facts from text that people keep for reading: an FAQ page, or statements, one a line."""

import re
from collections.abc import Collection, Iterator, Sequence
from unicodedata import normalize

from tllm.ops.core.data.formats import Problem, Rows, field_name
from tllm.ops.core.data.markdown import MarkdownBlock, block_rows, blocks, is_table_of
from tllm.ops.core.progress import warn
from tllm.ops.edit.facts.phrasebook import WORD
from tllm.ops.edit.facts.subjects import name_runs

_BULLET = r"(?:[-*+\u2022]|\d+[.)])\s+"
_ASKED = re.compile(rf"(?i)(?:{_BULLET})?[*_]*(?:q|question) ?\d*[:.)][*_]*\s+")
_ANSWERED = re.compile(rf"(?i)\A(?:{_BULLET})?[*_]*(?:a|answer) ?\d*:[*_]*\s+")
_QUESTION_END = re.compile(r"[?\uff1f][*_]*\s*$")
_RULE = re.compile(r"|---|```\w*")  # or a blank line, or a fence
_LINKS = """is are was were in at on of by to for from as with the a an called named"""
_LINKING_WORDS = frozenset(_LINKS.split())
_FEWEST_WORDS = 3
_HEADER_WITHIN = 30  # lines


def page_rows(text: str, columns: Collection[str]) -> Rows | None:
    """Rows with `prompt` and `target`, or None if the text is JSON, YAML or a delimited table."""
    text = normalize("NFC", text)
    lines = [line.strip() for line in text.split("\n")]
    if _is_json(lines):
        return None
    page = list(blocks(text))
    if _levels(page):
        return _from_headings(page, columns)
    if holds_records(lines, columns):
        return None
    if any(map(_is_asked, lines)):
        return _from_lines(lines)
    return _statements(lines)


def page_or_prompts(text: str, columns: Collection[str]) -> Rows | None:
    """As `page_rows`, but where nothing is answered, each line is a `prompt`."""
    lines = [line.strip() for line in normalize("NFC", text).split("\n")]
    if _is_json(lines):
        return None
    filled = [(n, line) for n, line in enumerate(lines, 1) if not _RULE.fullmatch(line)]
    bare = [(n, line.lstrip("# ")) for n, line in filled if line[0] != "#" or _is_asked(line)]
    # In a list of questions and statements, a question's next line is no answer to it.
    is_page = any(_ANSWERED.match(line) for _, line in bare) or (
        _levels(list(blocks(text))) and not all(_is_asked(line) for _, line in bare)
    )
    if is_page:
        return page_rows(text, columns)
    if holds_records(lines, columns):
        return None
    return ((number, {"prompt": _question(line)}) for number, line in bare)


def _is_asked(line: str) -> bool:
    return bool(_ASKED.match(line) or _QUESTION_END.search(line))


def _is_json(lines: Sequence[str]) -> bool:
    first = next((line for line in lines if line and not line.startswith("#")), "")
    return bool(re.match(r'\{|\[\s*($|[\[\]{"])', first))


def holds_records(lines: Sequence[str], columns: Collection[str]) -> bool:
    """Whether it is JSON, or has a table's header or a YAML field. `Q:` is a label, no field."""

    def names_columns(line: str) -> bool:
        cells = [field_name(cell.strip("\"'* ")) for cell in re.split(r"[,;\t|]", line)]
        key = re.match(r"(?:-\s+)?([\w ]+):(\s|$)", line)
        label = not line.startswith("-") and (_ASKED.match(line) or _ANSWERED.match(line))
        field = key is not None and field_name(key[1]) in columns and not label
        return field or (any(cell in columns for cell in cells) and not label)

    return _is_json(lines) or any(map(names_columns, lines[:_HEADER_WITHIN]))


def _question(line: str) -> str:
    line = _ASKED.sub("", line, count=1) if _ASKED.match(line) else line
    return re.sub(rf"^{_BULLET}", "", line.strip("*_ ")).strip("*_ ")


def _row(line: int, question: str, answer: str) -> tuple[int, object]:
    if not answer.strip():
        return line, Problem(f"{question[:60]!r} has no answer beneath it. Add one, or remove it.")
    return line, {"prompt": _question(question), "target": _ANSWERED.sub("", answer), "chat": True}


def _levels(page: Sequence[MarkdownBlock]) -> set[int]:
    """Those of the headings that are questions."""
    return {b.level for b in page if b.kind == "heading" and _QUESTION_END.search(b.cells[0][0])}


def _from_headings(page: Sequence[MarkdownBlock], columns: Collection[str]) -> Rows:
    """A heading is asked if it is a question, or has text and stands at a question's level."""
    sections: list[tuple[MarkdownBlock | None, list[MarkdownBlock]]] = [(None, [])]
    for block in page:
        if block.kind == "heading":
            sections.append((block, []))
        elif is_table_of(block, columns):
            yield from block_rows(block)
        elif not block.source[0].lstrip().startswith("<!--"):
            sections[-1][1].append(block)
    levels = _levels(page)
    for heading, body in sections:
        title = heading.cells[0][0] if heading else ""
        if heading and (_QUESTION_END.search(title) or (body and heading.level in levels)):
            yield _row(heading.line, title, "\n\n".join(map(_text, body)))
        elif body:
            _left_out(body[0].line)


def _left_out(line: int) -> None:
    warn(f"The text at line {line} is under no question, so it was left out.")


def _text(block: MarkdownBlock) -> str:
    if block.kind == "paragraph":  # wrapped lines are one line
        return block.cells[0][0].replace("\n", " ")
    return "\n".join(block.source).strip()


def _from_lines(lines: Sequence[str]) -> Rows:
    """`Q:` lines, or failing those any line that ends in a question mark, each above its answer."""
    starts = [i for i, line in enumerate(lines) if _ASKED.match(line)]
    starts = starts or [i for i, line in enumerate(lines) if _QUESTION_END.search(line)]
    if before := [i for i, line in enumerate(lines[: starts[0]], 1) if line and line[0] != "#"]:
        _left_out(before[0])
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        body = [b for b in blocks("\n".join(lines[start + 1 : end])) if b.kind != "heading"]
        yield _row(start + 1, lines[start], "\n\n".join(map(_text, body)))


def _statements(lines: Sequence[str]) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(lines, 1):
        if line and not line.startswith("#") and line != "---":
            yield number, split_statement(re.sub(rf"^{_BULLET}", "", line))


def split_statement(statement: str) -> dict[str, str] | Problem:
    """The target is a closing name; else runs from a number; else follows the last link word."""
    text = statement.rstrip(".! ")
    words, names = list(WORD.finditer(text)), name_runs(text)
    if len(words) < _FEWEST_WORDS or "\t" in text or re.search(r"\w[,;][^\W\d]|\?", text):
        return Problem(
            "no header row found, and this is not a statement. Name the columns, as in "
            "prompt,target, or write one sentence a line."
        )
    subject_end = names[0][2] if names and names[0][2] < len(text) else words[1].end()
    starts: list[int] = []
    for _, start, end in reversed(names):  # a list of names, such as "Lisbon, Portugal", is one
        if text[end : starts[0] if starts else None] in ((", ", " and ") if starts else ("",)):
            starts.insert(0, start)
    starts += [m.start() for m in re.finditer(r"(?<!\S)\W?\d", text)]
    starts += [w.end() + 1 for w in reversed(words[:-1]) if w[0] in _LINKING_WORDS]
    start = next((s for s in starts if s > subject_end), text.rfind(" ") + 1)
    return {"prompt": text[:start].rstrip(), "target": text[start:]}
