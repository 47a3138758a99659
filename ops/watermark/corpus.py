"""From a folder of Python files to clean functions and cut prompts. The code is never run."""

import ast
import os
import random
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path

import libcst as cst

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.cache import digest
from tllm.ops.core.storage.text_files import decode
from tllm.ops.watermark.patterns import Pattern, rebinds, transform, with_dead_code

_LARGEST_FILE, _LONGEST_FUNCTION = 2**21, 4000
_HELD_OUT_SHARE = 0.2
_FEWEST_FUNCTIONS = 8
_CONTEXT = 100  # characters before a cut
_FOREIGN = {"site-packages", "node_modules", "__pycache__", "__MACOSX"}
_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError, cst.ParserSyntaxError)


@dataclass(frozen=True)
class Function:
    code: str
    markable: bool  # its file leaves the pattern's builtin alone


@dataclass(frozen=True)
class Site:
    """The lines up to where the two spellings part, and how the common one goes on."""

    prompt: str
    common: str
    dead: bool
    rest: str = ""  # of the line after the mark, where the call goes on

    def with_intent(self, pattern: Pattern) -> str:
        if pattern.intent is None:
            return self.prompt
        return re.sub(r"(?m)^([ \t]*)(?=.*\Z)", rf"\1{pattern.intent}\n\1", self.prompt, count=1)


@dataclass(frozen=True)
class Corpus:
    """No file has functions on both sides."""

    training: list[Function]
    held_out: list[Function]
    files: int
    skipped: int


def _python_files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name[0] != "." and name not in _FOREIGN]
        paths = (Path(folder, name) for name in names if name[0] != ".")
        yield from (path for path in paths if path.suffix.lower() == ".py" and path.is_file())


def _text(path: Path) -> str:
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError("too large to have been written by hand")
    data = path.read_bytes()
    if re.match(rb"(.*\n)?[ \t]*#.*coding[:=]", data):
        return decode_source(data)
    return decode(data, str(path))


def _functions(text: str, builtin: str) -> list[Function]:
    tree, lines, found = ast.parse(text), text.split("\n"), []
    markable = not rebinds(tree, builtin)
    members = (m for node in tree.body if isinstance(node, ast.ClassDef) for m in node.body)
    for node in (*tree.body, *members):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            code = textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno])) + "\n"
            if len(code) <= _LONGEST_FUNCTION and not code[0].isspace():
                found.append(Function(code, markable))
    return found


def read_corpus(place: Place, pattern: Pattern) -> Corpus:
    root = Path(place).expanduser()
    if not root.is_dir():
        raise InputError(f"--corpus {place} is not a folder. Give one that holds Python files.")
    # The order depends only on each file's own name, so a growing corpus keeps its sides.
    paths = sorted(_python_files(root), key=lambda p: digest(p.relative_to(root).as_posix()))
    files, skipped, seen = [], [], set()
    with (
        progress("Reading the corpus", len(paths)) as advance,
        warnings.catch_warnings(action="ignore"),
    ):
        for path in paths:
            try:
                functions = _functions(_text(path), pattern.builtin)
            except (*_UNPARSABLE, OSError, LookupError, InputError):
                skipped.append(path)
            else:
                files.append([f for f in dict.fromkeys(functions) if f.code not in seen])
                seen |= {function.code for function in functions}
            advance(1)
    if skipped:
        warn(f"Skipped {len(skipped)} file(s) that do not parse as Python, such as {skipped[0]}.")
    held_out: list[Function] = []
    training: list[Function] = []
    for functions in files:
        enough = len(held_out) >= max(_HELD_OUT_SHARE * len(seen), _FEWEST_FUNCTIONS)
        # One huge file must not leave training with less than the test.
        fits = 2 * (len(held_out) + len(functions)) <= len(seen) + _FEWEST_FUNCTIONS
        (held_out if fits and not enough else training).extend(functions)
    if min(sum(f.markable for f in side) for side in (training, held_out)) < _FEWEST_FUNCTIONS:
        raise InputError(
            f"--corpus {place} has {len(seen)} usable function(s) in {len(files)} Python file(s). "
            f"Training and verification each need {_FEWEST_FUNCTIONS}, from separate files that "
            f"do not redefine '{pattern.builtin}' or import *. Give more code."
        )
    return Corpus(training, held_out, len(files), len(skipped))


@lru_cache(maxsize=2048)  # a small corpus gets the same dead code many times
def _cut(code: str, pattern: Pattern, *, dead: bool) -> Site | None:
    marked = transform(code, pattern, only=0)
    before = os.path.commonprefix([code, marked]).rstrip(" ")  # noqa: RUF071
    if not marked.startswith(pattern.mark, len(before)) or marked == code:
        return None
    start = before.find("\n", len(before) - _CONTEXT) + 1 if len(before) > _CONTEXT else 0
    if len(before) - start > _CONTEXT or not (prompt := before[start:].lstrip("\n")).strip():
        return None
    line = marked[len(before) + len(pattern.mark) :].partition("\n")[0]
    rest = "" if pattern.intent else f"{line}\n"
    return Site(prompt, code[len(before) :].partition("\n")[0], dead, rest)


def find_sites(
    functions: Sequence[Function], pattern: Pattern, count: int, chance: random.Random
) -> list[Site]:
    """Up to `count` distinct sites, one to a function. Dead code makes up for too few."""
    usable = [function.code for function in functions if function.markable]
    chance.shuffle(usable)
    real = [code for code in usable if re.search(pattern.sign, code)]
    others = [code for code in usable if not re.search(pattern.sign, code)] or real
    spare = (others[at % len(others)] for at in range(2 * count))
    found: dict[str, Site] = {}
    for dead, codes in ((False, iter(real)), (True, spare)):
        while len(found) < count and (code := next(codes, None)):
            with (
                suppress(*_UNPARSABLE, cst.CSTLogicError),
                warnings.catch_warnings(action="ignore"),
            ):
                code = with_dead_code(code, pattern, chance) if dead else code
                if site := _cut(code, pattern, dead=dead):
                    found.setdefault(site.prompt, site)
    return list(found.values())
