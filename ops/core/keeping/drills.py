"""A drill is a claim put as examples that training can replay. No torch here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tllm.ops.core.checkpoints.evidence import Retired
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.text.examples import Example

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model


@dataclass(frozen=True)
class Drill:
    """Examples, and what the model is to go on doing at their scored tokens.

    `say`: greedy decoding gives them. `floor`, `ceiling`: their level stays that high, or that
    low. `same`: the distributions stay as they are.
    """

    aim: Literal["say", "floor", "ceiling", "same"]
    examples: Sequence[Example]
    # A level is the mean of the rows' probabilities, or the log-probability by token or by row.
    level: Literal["probability", "token", "row"] = "token"
    claimed: float | None = None  # the level; by default, what the model has at the start
    slack: float | None = None  # by how much the level, or the share of rows said, may worsen
    watched: Sequence[Example] = ()  # for `same`: unreplayed text whose level must not fall
    # If set, it chooses each row's last token, from the model's likeliest ones at the start.
    ending: Callable[[Example, Sequence[int]], int] | None = None
    lead: float = 0  # for `say`: logits by which each token must beat all others
    is_due: bool = False  # whether it is to be met even where the model misses it at the start
    is_test: bool = False  # whether its claim's worth lies in these rows not being trained on


@dataclass(frozen=True)
class Contradiction:
    """The rows of a claim that new data overrules."""

    rows: Sequence[int]
    is_whole: bool
    reason: str  # for the lineage, so it quotes nothing
    named: Sequence[str] = ()  # the rows, for the owner
    facts: Retired | None = None  # set if they are stored facts, which leave the checkpoint
    enforce: Callable[["Model"], Drill] | None = None  # if training alone may not overrule them


@dataclass(frozen=True)
class Keeper:
    """How the claims of one check are kept."""

    # From a model on which the claim holds, or else from the one that is to be mended.
    drills: Callable[["Model", Entry], list[Drill]]
    protects: str | None = None  # what it keeps through every step; if None, it is for `repair`
    mending: Callable[["Model", Entry], list[Drill]] | None = None  # `repair`'s, if they differ
    contradiction: Callable[["Entry", Lessons], Contradiction | None] = lambda *_: None
    needs_teacher: bool = False  # whether only a model on which it holds can show what to restore
    frozen_layers: Callable[[Entry], int] = lambda _: 0  # the lowest, which must not be tuned


KEEPERS: dict[str, Keeper] = {}  # by check; each family's `keeping` module fills it


def level_drill(
    entry: Entry, examples: Sequence[Example], level: Literal["probability", "token", "row"]
) -> Drill:
    """For a claim that is a probability of these examples, or else a loss on them."""
    claim, sign = entry.claim, 1 if level == "probability" else -1
    claimed, slack = claim.value, claim.tolerance
    if entry.missed_goal and entry.limit is not None:
        slack = 0.1 * abs(entry.limit)
        claimed = entry.limit + (slack if claim.better == "higher" else -slack)
    is_floor = (claim.better == "higher") == (sign > 0)
    return Drill("floor" if is_floor else "ceiling", examples, level, sign * claimed, slack)
