"""Facts that give one question two answers in different words."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.edit.facts.meanings import is_question, meanings
from tllm.ops.edit.facts.phrasebook import WORD
from tllm.ops.edit.facts.records import Fact, FactKey, note_places
from tllm.ops.edit.settings import OnConflict

_REMEDY = (
    "Keep one, or choose with --on-conflict first|last|skip. If they are different questions, "
    'give --on-conflict both, or mark one row "distinct": true.'
)


def _agree(first: str, second: str) -> bool:
    """One has the other's words in a row, and no further number or denial."""
    short, long = sorted((" ".join(WORD.findall(t.casefold())) for t in (first, second)), key=len)
    before, shared, after = f" {long} ".partition(f" {short} ")
    signs = [set(re.findall(r"[$%\u00a3\u20ac\u00a5+#]", target)) for target in (first, second)]
    is_qualified = re.search(r"\d|\b(not?|never)\b|n't", f"{before} {after}")
    return first == second or bool(short and shared and not is_qualified and signs[0] == signs[1])


def _pairs(facts: Sequence[Fact], settled: Collection[FactKey]) -> list[tuple[Fact, Fact]]:
    """Those that conflict, each in the order of `facts`."""
    groups: dict[Hashable, list[Fact]] = defaultdict(list)
    found = []
    for fact, meaning in zip(facts, meanings(facts), strict=True):
        if not fact.distinct:
            found += [
                (other, fact)
                for other in groups[meaning]
                if not (fact.key in settled and other.key in settled)
                and not _agree(other.target, fact.target)
            ]
            groups[meaning].append(fact)
    return found


def without_conflicts(
    facts: Sequence[Fact],
    live: Sequence[Fact],
    on_conflict: OnConflict,
    unchanged: Collection[FactKey] = (),
) -> tuple[list[Fact], list[Fact]]:
    """The facts to keep, and the `live` ones that they replace.

    Two facts that the model has already, being `live` or `unchanged`, are left as they are.
    """
    old = {fact.key for fact in live}
    pairs = _pairs([*live, *facts], {*old, *unchanged})

    def told(first: Fact, second: Fact) -> str:
        place = "in the model" if first.key in old else f"at {first.where}"
        return (
            f"{second.where}: {second.prompt!r} -> {second.target!r} seems to reword "
            f"{first.prompt!r} -> {first.target!r} {place}"
        )

    if on_conflict == "refuse":
        # A statement can have two true endings, as a city can have two twins.
        refuse_all([f"{told(*pair)}. {_REMEDY}" for pair in pairs if is_question(pair[1])])
        note = "Taught statements that may contradict others (see --on-conflict)"
        note_places(note, [told(*pair) for pair in pairs])
        return list(facts), []
    if on_conflict == "both":
        marked = {second.key for _, second in pairs}
        return [replace(f, distinct=True) if f.key in marked else f for f in facts], []
    losers = {
        "first": {second.key for _, second in pairs},
        "last": {first.key for first, _ in pairs},
        "skip": {fact.key for pair in pairs for fact in pair} - old,
    }[on_conflict]
    what = "Left out" if on_conflict == "skip" else f"Kept the {on_conflict} of"
    note_places(f"{what} facts that contradict others", [told(*pair) for pair in pairs])
    kept = [fact for fact in facts if fact.key not in losers]
    if facts and not kept:
        raise InputError(f"Every fact is contradicted, so --on-conflict {on_conflict} leaves none.")
    return kept, [fact for fact in live if fact.key in losers]
