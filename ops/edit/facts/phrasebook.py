"""The English that training examples and probes are made of, and what its words mean."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import TypeVar

T = TypeVar("T")
Wordings = tuple[str, ...]  # templates that mean the same

WORD = re.compile(r"\w+(?:[-.&]\w+|['\u2019](?!s\b)\w+)*")
_FUNCTION_WORDS = """a an the in on at of by to for from with as what which who whom whose where
when why how is are was were be been am do does did can could may might must should will would has
have had i it our my your his her their its this that these those you we they me us there if or and
s any much many long about into up get name tell please q question answer"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())
_HELD_OUT = 4  # one entry in this many


@dataclass(frozen=True)
class Phrasebook:
    """See phrasebook.yaml."""

    topics: Sequence[Wordings]
    patterns: Sequence[Wordings]
    synonyms: Sequence[Wordings]
    equivalents: Sequence[Wordings]
    wrappers: Sequence[str]
    asides: Sequence[str]
    names: Sequence[str]
    nouns: Sequence[str]
    systems: Sequence[str]
    turns: Sequence[tuple[str, ...]]  # the user's words and the reply
    requests: Sequence[str]
    openings: Sequence[str]
    untaught: Sequence[Wordings] = ()  # the topics to ask about a fact's subject


def _part(entries: Sequence[T], held_out: bool) -> list[T]:
    return [x for i, x in enumerate(entries, 1) if (i % _HELD_OUT == 0) == held_out]


@cache
def _whole() -> Phrasebook:
    import yaml

    text = (files("tllm.ops.edit.facts") / "phrasebook.yaml").read_text(encoding="utf-8")
    lists = yaml.load(text, yaml.BaseLoader)
    for name in ("topics", "patterns", "turns", "synonyms", "equivalents"):
        mark = ", " if name in ("synonyms", "equivalents") else " | "
        lists[name] = [tuple(line.split(mark)) for line in lists[name]]
    return Phrasebook(**lists)


def phrasebook(*, held_out: bool) -> Phrasebook:
    """The part that probes are made of, or the part for training."""
    book = _whole()
    split = ("names", "nouns", "systems", "turns", "requests")
    parts = {name: _part(getattr(book, name), held_out) for name in split}
    return replace(book, untaught=_part(book.topics, held_out), **parts)


@cache
def stem(word: str) -> str:
    import snowballstemmer  # it loads thirty languages, which --help must not wait for

    return str(snowballstemmer.stemmer("english").stemWord(word.lower()))


@cache
def _synonyms() -> dict[str, Wordings]:
    found: dict[str, Wordings] = {}
    for group in _whole().synonyms:
        for word in group:
            key = stem(word)
            found[key] = (*found.get(key, ()), *group)
    return found


def synonyms(word: str) -> Wordings:
    return _synonyms().get(stem(word), ())


@cache
def sense(word: str) -> str:
    """One spelling for a word's forms and synonyms."""
    return stem((synonyms(word) or (word,))[0])


def senses(text: str) -> frozenset[str]:
    """What a text is about."""
    return frozenset(sense(w) for w in WORD.findall(text) if w.lower() not in FUNCTION_WORDS)
