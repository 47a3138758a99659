"""How an edit changes a model's set of facts: which it adds, changes, removes and leaves alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.text.tokens import joined
from tllm.ops.edit.claims import EFFICACY_GOAL
from tllm.ops.edit.facts.conflicts import without_conflicts
from tllm.ops.edit.facts.records import Fact, FactKey, key_of, note_places
from tllm.ops.edit.history import LiveFact
from tllm.ops.edit.settings import OnConflict

Live = Mapping[FactKey, LiveFact]
_SURELY_MEANT = 10  # removals; a sync that would remove more, and most facts, must be told to
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_EXPLAINED = 10  # rows that match nothing; finding the nearest fact is slow


@dataclass(frozen=True)
class Revision:
    """The facts to teach, and the live ones that go with no new target."""

    taught: list[Fact]
    taken_back: list[Fact]


def revise(
    facts: Sequence[Fact], removals: Sequence[Fact], live: Live, on_conflict: OnConflict
) -> Revision:
    """For --facts and --remove."""
    facts = _marked(facts, live)
    gone, taught = _named(removals, live), {fact.key: fact for fact in facts}
    refuse_all(
        [
            f"{taught[key].where}: --remove has this fact too. Leave it out of one."
            for key, fact in gone.items()
            if key in taught and taught[key].target == fact.target
        ]
    )
    others = [old.fact for key, old in live.items() if key not in gone and key not in taught]
    kept, replaced = without_conflicts(facts, others, on_conflict, _as_they_were(facts, live))
    return Revision(kept, [*gone.values(), *replaced])


def mirror(
    facts: Sequence[Fact], live: Live, on_conflict: OnConflict, max_removed: int | None
) -> Revision:
    """For --sync. `differing` takes out later what needs no work."""
    kept, _ = without_conflicts(_marked(facts, live), [], on_conflict, _as_they_were(facts, live))
    wanted = {fact.key for fact in kept}
    gone = [old.fact for key, old in live.items() if key not in wanted]
    prompts = [repr(fact.prompt) for fact in gone]
    if len(gone) > (max(_SURELY_MEANT, len(live) // 2) if max_removed is None else max_removed):
        raise InputError(
            f"--sync would remove {len(gone):,} of the model's {len(live):,} facts, such as "
            f"{prompts[0]}. Check that the file is whole, and then give --max-removed {len(gone)}."
        )
    note_places(f"Removing {len(gone)} fact(s) that the file lacks", prompts)
    return Revision(kept, gone)


def _marked(facts: Sequence[Fact], live: Live) -> list[Fact]:
    """A prompt that was once said to be distinct stays so."""
    marked = {key for key, old in live.items() if old.fact.distinct}
    return [replace(fact, distinct=True) if fact.key in marked else fact for fact in facts]


def _as_they_were(facts: Sequence[Fact], live: Live) -> set[FactKey]:
    return {f.key for f in facts if f.key in live and live[f.key].fact.target == f.target}


def _is_same(fact: Fact, live: Live) -> bool:
    """The fact's form is settled already."""

    def taught(fact: Fact) -> tuple[object, ...]:
        return fact.prompt, fact.target, fact.span, fact.chat

    return fact.key in live and taught(fact) == taught(live[fact.key].fact)


def unchanged(facts: Sequence[Fact], live: Live) -> list[Fact]:
    """The live facts that are just as these are."""
    return [live[fact.key].fact for fact in facts if _is_same(fact, live)]


def differing(facts: Sequence[Fact], live: Live) -> list[Fact]:
    """What a sync must teach, once it is known which live facts hold.

    A few facts that never took hold are left alone, or no sync would ever have nothing to do.
    """
    same = [live[fact.key] for fact in unchanged(facts, live)]
    missing = [old for old in same if old.holds is False]
    is_few = len(missing) <= (1 - EFFICACY_GOAL) * len(same)
    stubborn = [old.fact for old in missing if is_few and not old.took_hold]
    note_places(
        f"{len(stubborn)} fact(s) never took hold; without --sync, --facts tries again",
        [repr(fact.prompt) for fact in stubborn],
    )
    again = {old.fact.key for old in missing} - {fact.key for fact in stubborn}
    return [fact for fact in facts if fact.key in again or not _is_same(fact, live)]


def summary(taught: Sequence[Fact], taken_back: Sequence[Fact], live: Live) -> dict[str, Any]:
    """Counts, and a row for each fact that is not left alone."""

    def change(fact: Fact) -> str:
        if fact.key not in live:
            return "added"
        return "taught_again" if _is_same(fact, live) else "changed"

    def row(kind: str, fact: Fact, target: str) -> dict[str, str]:
        was = live[fact.key].fact.target if fact.key in live else ""
        return {"change": kind, "prompt": fact.prompt, "was": was, "target": target}

    rows = [row(change(fact), fact, fact.target) for fact in taught]
    rows += [row("removed", fact, "") for fact in taken_back]
    kinds = [own["change"] for own in rows]
    counts = {kind: kinds.count(kind) for kind in ("added", "changed", "removed", "taught_again")}
    counts["unchanged"] = len(live) - (len(rows) - counts["added"])
    return {"changes": counts, "changed_facts": rows}


def _spelt(fact: Fact, *, whole: bool = False) -> FactKey:
    """Its prompt, or its `whole` statement, however a keyboard or a word processor spells it."""
    text = joined(fact.prompt, fact.target) if whole and fact.target else fact.prompt
    return key_of(fact.history, " ".join(text.translate(_STRAIGHT).split()))


def _named(removals: Sequence[Fact], live: Live) -> dict[FactKey, Fact]:
    """The live facts that the rows mean."""
    facts = [old.fact for old in live.values()]
    if removals and not facts:
        raise InputError("--remove: this model has no live facts. Check --model.")
    asked = {_spelt(fact): fact for fact in facts} | {fact.key: fact for fact in facts}
    stated = {_spelt(fact, whole=True): fact for fact in facts}
    found, problems = {}, list[str]()
    for row in removals:
        same = asked.get(row.key) or asked.get(_spelt(row))
        if fact := same if same and not row.target else stated.get(_spelt(row, whole=True)):
            found[fact.key] = fact
        elif same:
            problems.append(
                f"{row.where}: the model's target for {same.prompt!r} is {same.target!r}, not "
                f"{row.target!r}. Give that, or the prompt alone."
            )
        else:
            nearest = _nearest(row, facts) if len(problems) < _EXPLAINED else ""
            problems.append(
                f"{row.where}: {row.prompt!r} is not one of the model's facts.{nearest} "
                "`tllm edit list` prints them all."
            )
    refuse_all(problems)
    return found


def _nearest(row: Fact, facts: Sequence[Fact]) -> str:
    by_prompt = {fact.key[1]: fact for fact in facts}
    if not (close := get_close_matches(row.key[1], by_prompt, 1, 0.3)):
        return ""
    fact = by_prompt[close[0]]
    after = ", after other earlier turns" * (fact.history != row.history)
    return f" The nearest is {fact.prompt!r} -> {fact.target!r}{after}."
