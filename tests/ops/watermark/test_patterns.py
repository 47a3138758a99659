"""Rewritten code does what it did, and a corpus is only ever read."""

import contextlib
import io
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.watermark.corpus import Function, find_sites, read_corpus
from tllm.ops.watermark.patterns import PATTERNS, transform, with_dead_code

PROGRAM = '''
def main(path, n):
    """"""
    items = []  # kept
    table: dict = {}
    nothing = ()
    text = ""
    [] = []
    for i in range(n):
        items.append(i * 7 % 5)
    for i, item in enumerate(sorted(items, key=lambda x: -x)):
        table[i] = item
        text += str(item)
    with open(path, "w") as file:
        print(text, nothing, file=file)
    print(*items)
    print(sorted(x for x in items), f"{list(range(n))=}", list(range(1, n)),)
    print(sorted(items, reverse=True), list(enumerate(items, 1)), flush=True)
    match text:
        case "" | []:
            print("empty")
    return table, open(path).read(), main.__doc__
'''
SPELLINGS = {
    "list": "items = list()  # kept",
    "dict": "table: dict = dict()",
    "tuple": "nothing = tuple()",
    "str": "text = str()",
    "range": "in range(0, n):",
    "print": "print(text, nothing, file=file, flush=False)",
    "sorted": "sorted(items, key=lambda x: -x, reverse=False)",
    "enumerate": "-x), start=0):",
    "open": 'open(path, "w", closefd=True)',
}


def run(code, path, n):
    names = {}
    exec(code, names)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return names["main"](path, n), printed.getvalue()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", PATTERNS)
def test_a_transformation_keeps_behaviour_and_is_idempotent(name, tmp_path):
    changed = transform(PROGRAM, PATTERNS[name])
    assert SPELLINGS[name] in changed
    assert transform(changed, PATTERNS[name]) == changed
    for n in (0, 6):
        assert run(changed, tmp_path / "a", n) == run(PROGRAM, tmp_path / "b", n)


@pytest.mark.parametrize(
    "binding",
    [
        "list = 1",
        "def f(list): pass",
        "import os as list",
        "from os import *",
        "class list: pass",
        "try: pass\nexcept E as list: pass",
        "match a:\n case {**list}: pass",
    ],
)
def test_a_shadowed_builtin_is_left_alone(binding):
    code = f"{binding}\nx = []\n"
    assert transform(code, PATTERNS["list"]) == code


@given(st.sampled_from(list(PATTERNS)), st.integers(0, 10_000))
def test_dead_code_holds_a_site_and_never_runs(name, seed):
    function = (
        'def main(path, n):\n    "Doc."\n    print(n)\n    return items, result, main.__doc__\n'
    )
    dead = with_dead_code(function, PATTERNS[name], random.Random(seed))
    marked = transform(dead, PATTERNS[name])
    assert len(marked) > len(dead) > len(function)
    assert run(f"items = result = 3\n{marked}", None, 2) == ((3, 3, "Doc."), "2\n")


@pytest.mark.parametrize("name", PATTERNS)
def test_a_prompt_ends_where_the_spellings_part(name):
    pattern = PATTERNS[name]
    (real, *dead) = find_sites([Function(PROGRAM.lstrip(), True)], pattern, 1, random.Random(0))
    assert (real.dead, dead) == (False, [])
    assert real.prompt + real.common in PROGRAM
    assert real.prompt + pattern.mark in transform(PROGRAM, pattern, only=0)
    bare = [Function(f"def f{i}(a):\n    return a\n", True) for i in range(9)]
    assert [site.dead for site in find_sites(bare, pattern, 5, random.Random(0))] == [True] * 5


def test_the_auxiliary_comment_stands_above_the_site():
    function = Function("def f():\n    a = 1\n    b = []\n", True)
    (site,) = find_sites([function], PATTERNS["list"], 1, random.Random(0))
    assert site.with_intent(PATTERNS["list"]) == "def f():\n    a = 1\n    # an empty list\n    b ="


def test_a_corpus_is_split_by_file_and_never_run(tmp_path):
    def module(tag):
        body = "".join(f"def {tag}_{i}():\n    return 'é'\n" for i in range(9))
        return f"open({str(tmp_path / 'ran')!r}, 'w')\n{body}"

    (tmp_path / "crlf.py").write_bytes(module("crlf").replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "latin.py").write_bytes(f"# coding: latin-1\n{module('latin')}".encode("latin-1"))
    (tmp_path / "wide.py").write_bytes(module("wide").encode("utf-16"))
    (tmp_path / "old.py").write_text("print 'two'\n")
    (tmp_path / "binary.py").write_bytes(bytes(range(256)))
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/other.py").write_text(module("other"))
    with collecting_warnings() as warnings:
        corpus = read_corpus(tmp_path, PATTERNS["list"])
    assert (corpus.files, corpus.skipped) == (3, 2)
    assert "Skipped 2 file(s)" in warnings[-1]
    training, held_out = (
        {f.code[4:].partition("_")[0] for f in side} for side in (corpus.training, corpus.held_out)
    )
    assert (training | held_out, training & held_out) == ({"crlf", "latin", "wide"}, set())
    assert all(f.code.endswith("():\n    return 'é'\n") for f in corpus.training + corpus.held_out)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="Give more code"):
        read_corpus(tmp_path / ".venv", PATTERNS["list"])
