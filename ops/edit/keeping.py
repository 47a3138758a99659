"""How facts last through later steps, and which of them new data contradicts. No torch here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tllm.ops.core.checkpoints.depth import added_blocks
from tllm.ops.core.checkpoints.evidence import stored_rows
from tllm.ops.core.checkpoints.files import Checkpoint, as_checkpoint
from tllm.ops.core.keeping.drills import KEEPERS, Contradiction, Drill, Keeper
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.text.words import spaced
from tllm.ops.edit.bank.layout import SUBJECTS
from tllm.ops.edit.facts.meanings import is_question, meanings
from tllm.ops.edit.facts.phrasebook import senses
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.gates.layout import ROLE
from tllm.ops.edit.history import gate_units, live_facts, retiring, stored_facts
from tllm.ops.edit.scoring.probes import ASKING, RATES

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

_MOST_COMPARED = 5_000  # new questions that are parsed for their meaning


def routing_layers(gated: Sequence[int], added: dict[str, list[int]]) -> int:
    """How many of the lowest layers decide which gate opens.

    Gates read differences that are far smaller than any tuning makes, so replay cannot hold them.
    """
    deciding = [*sorted(gated)[:2], *added.get(ROLE, [])[:2], *added.get(SUBJECTS, [])]
    return max(deciding, default=-1) + 1


def _frozen_layers(entry: Entry) -> int:
    source: Checkpoint = as_checkpoint(entry.source)
    is_gated = any(not live.written for live in live_facts(source).values())
    return routing_layers([*gate_units(source)], added_blocks(source)) if is_gated else 0


def _reworded(facts: Sequence[Fact], lessons: Lessons) -> dict[Fact, list[str]]:
    """The new replies to each fact's question in other words."""
    asked = [fact for fact in facts if is_question(fact) and not fact.history]
    about = set[str]().union(*(senses(fact.prompt) for fact in asked))
    near = (
        Fact(question, reply, (0, len(question)), "", chat=True, guessed=True)
        for question, reply in (lessons.exchanges() if asked else ())
        if 2 * len(about & (own := senses(question))) >= len(own) > 0
    )
    new = [fact for fact, _ in zip(near, range(_MOST_COMPARED), strict=False)]
    meant, replies = meanings([*asked, *new]) if new else [], dict[object, list[str]]()
    for fact, meaning in zip(new, meant[len(asked) :], strict=True):
        replies.setdefault(meaning, []).append(fact.target)
    return {fact: replies.get(meaning, []) for fact, meaning in zip(asked, meant, strict=False)}


def _contradiction(entry: Entry, lessons: Lessons) -> Contradiction | None:
    if "facts" not in entry.files:
        return None
    facts, rows = stored_facts(entry.files["facts"]), stored_rows(entry.files["facts"])
    covered = [at for at, row in enumerate(rows) if lessons.covers and lessons.covers(row)]
    answers, reworded = lessons.answers(f.prompt for f in facts), _reworded(facts, lessons)
    replaced = {}
    for at, fact in enumerate(facts):
        given = [*answers[spaced(fact.prompt)], *reworded.get(fact, ())]
        if given and not any(spaced(fact.target) in spaced(text) for text in given):
            replaced[at] = replace(fact, target=given[-1])
    if not (gone := sorted({*covered, *replaced})):
        return None
    gated = [fact for fact in replaced.values() if fact.chat]
    return Contradiction(
        gone,
        len(gone) == len(facts),
        f"the new data {'gives other answers' if replaced else 'forgets them'}",
        [repr(facts[at].prompt) for at in gone],
        retiring([facts[at] for at in gone]),
        partial(_enforced, entry, gated) if gated else None,
    )


def _enforced(entry: Entry, facts: Sequence[Fact], model: "Model") -> Drill:
    """A gate goes on opening, and one row among many would not outweigh it."""
    from tllm.ops.edit.drills import builder_for, said

    builder = builder_for(model, entry)
    return Drill("say", [said(builder, fact) for fact in facts], slack=0, is_due=True)


def _facts(model: "Model", entry: Entry) -> list[Drill]:
    from tllm.ops.edit.drills import fact_drills

    return fact_drills(model, entry)


def _probes(model: "Model", entry: Entry) -> list[Drill]:
    from tllm.ops.edit.drills import probe_drills

    return probe_drills(model, entry)


for _rate in RATES:
    KEEPERS[f"edit.{_rate}"] = Keeper(_probes, needs_teacher=_rate not in ASKING)
KEEPERS["edit.efficacy"] = Keeper(
    _facts, "the facts", contradiction=_contradiction, frozen_layers=_frozen_layers
)
