"""Where the bank's blocks go, how many it needs, and which gates are whose.

A gate is two neighbouring units. `Fact.units` has the first unit of each of a fact's gates, counted
through the blocks of one role: its subject's gate, and then its answer gates.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import Fact

SUBJECTS, ANSWERS = "subjects", "answers"  # the roles of added blocks
_MISS_RATE = 0.06  # of facts, which then need an answer gate
_SPARE_ANSWERS = 8
_SHARED_STEPS = (12, 48)  # the least, and the most
OWN_STEPS = 4  # for a subject that starts from shared values
TEXT_TOKENS = 16_000  # of ordinary text, at which no gate is to open


@dataclass(frozen=True)
class Strength:
    """How readily subjects' gates open, and how hard their values push."""

    half_open: float  # on the way from a gate's rivals, at 0, to its own states, at 1
    longest: float  # a value's length, as a share of the state's
    stride: float  # of the search, likewise
    calm: float  # the weight of what a value must not sway


BOLD, GENTLE = Strength(0.47, 2.0, 0.35, 0.25), Strength(0.57, 0.85, 0.22, 1.0)
_CROWDED = (2000, 8000)  # subjects, between which the first gives way to the second


def strength(subjects: int) -> Strength:
    """The more subjects there are, the more often ordinary text opens a gate."""
    least, most = _CROWDED
    share = min(math.log(max(subjects / least, 1), most / least), 1)
    pairs = zip(astuple(BOLD), astuple(GENTLE), strict=True)
    return Strength(*(bold + share * (gentle - bold) for bold, gentle in pairs))


def subject_layer(shape: Architecture) -> int:
    """High enough to have read a name whole, and low enough for attention to carry a value on."""
    return min(round(0.38 * shape.depth), shape.depth - 2)


def shared_steps(facts: int) -> int:
    """Of the search for a value that this many facts share."""
    least, most = _SHARED_STEPS
    return min(least + facts // 2, most)


def obstacle(shape: Architecture) -> str | None:
    """Why the model cannot take a bank, if it cannot."""
    if shape.depth < 2:
        return "it has too few layers"
    if not any(found and found.kind == "mlp" for found in shape.projections):
        return "no layer has a dense MLP"
    if not shape.additive:
        return "its MLPs' output is normalised or scaled"
    return None


def name_of(fact: Fact) -> str:
    """What the fact's gate opens on. A common word that tllm chose needs the words before it."""
    is_name = not fact.guessed or fact.subject != fact.subject.lower()
    return fact.subject if is_name else fact.prompt[: fact.span[1]]


def sharing_a_gate(earlier: Iterable[Fact], changed: Iterable[Fact]) -> list[Fact]:
    """Banked facts whose subject's value must be found again, since it serves a changed fact."""
    names = set(map(name_of, changed))
    return [fact for fact in earlier if fact.units and name_of(fact) in names]


def taken(facts: Iterable[Fact]) -> dict[str, set[int]]:
    """The gates of these facts, by role."""
    listed = [fact.units for fact in facts if fact.units]
    return {
        SUBJECTS: {units[0] for units in listed},
        ANSWERS: {unit for units in listed for unit in units[1:]},
    }


def blocks_needed(
    shape: Architecture, facts: Sequence[Fact], earlier: Sequence[Fact], builder: PromptBuilder
) -> dict[str, list[int]]:
    """By role, the original layer that each block follows.

    Which tokens will need an answer gate is not known yet, so their number is a generous guess.
    """
    names, used = Counter(map(name_of, facts)), taken(earlier)
    worded = list(map(builder.finished, facts))
    answers = sum(len(w.target) - 1 + (w.at == 0) for w in worded) + _MISS_RATE * len(facts)
    answers += sum(count for count in names.values() if count > 2) + _SPARE_ANSWERS
    size = min(found.inputs for found in shape.projections if found and found.kind == "mlp") // 2
    return {
        SUBJECTS: [subject_layer(shape)] * math.ceil((len(used[SUBJECTS]) + len(names)) / size),
        ANSWERS: [shape.depth - 1] * math.ceil((len(used[ANSWERS]) + answers) / size),
    }
