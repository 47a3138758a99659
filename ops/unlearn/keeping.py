"""How what was forgotten stays so through later steps. No torch here."""

from typing import TYPE_CHECKING

from tllm.ops.core.keeping.drills import KEEPERS, Contradiction, Drill, Keeper, level_drill
from tllm.ops.core.keeping.lessons import Lessons, repeated_in
from tllm.ops.core.keeping.rows import of_rows, overruled_rows, sampled
from tllm.ops.core.lifecycle.claims import given_examples
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.text.samples import subsample
from tllm.ops.unlearn.claims import row_probabilities

if TYPE_CHECKING:
    from tllm.ops.core.models.model import Model

_RETAINED_ROWS = 128


def _measured(model: "Model", entry: Entry) -> list[Drill]:
    examples = subsample(given_examples(model, entry), entry.settings["limit"])
    return [level_drill(entry, examples, "probability")]


def _forgotten(model: "Model", entry: Entry) -> list[Drill]:
    """Rows that are back get a drill of their own, since a mean over many would pass them."""
    (drill,), limit = _measured(model, entry), entry.claim.parameters.get("row_limit", 1)
    found = row_probabilities(model, drill.examples, "forget")
    back = [row for row, now in zip(drill.examples, found, strict=True) if now > limit]
    return [drill, Drill("ceiling", back, "probability", limit / 5, limit / 20)]


def _some_retained(model: "Model", entry: Entry) -> list[Drill]:
    return [sampled(drill, _RETAINED_ROWS) for drill in _measured(model, entry)]


def _taught_again(entry: Entry, lessons: Lessons) -> Contradiction | None:
    rows = repeated_in(entry.given, lessons.taught) if entry.given and lessons.taught else []
    return of_rows(entry, rows, "the new data teaches them again")


KEEPERS["unlearn.forget_probability"] = Keeper(
    _measured, "the forgetting", _forgotten, _taught_again
)
KEEPERS["unlearn.retain_probability"] = Keeper(
    _some_retained, "the retained rows", _measured, overruled_rows
)
