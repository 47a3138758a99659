"""What the keepers of claims about a set of rows share. No torch here."""

from collections.abc import Sequence
from dataclasses import replace

from tllm.ops.core.keeping.drills import Contradiction, Drill
from tllm.ops.core.keeping.lessons import Lessons, overruled
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.text.samples import subsample


def of_rows(entry: Entry, rows: Sequence[int], reason: str) -> Contradiction | None:
    """`rows` number the claim's data. Those that an earlier step retired do not count again."""
    if not (new := sorted({*rows} - entry.left_out)):
        return None
    is_whole = len(entry.left_out) + len(new) == len(entry.given)
    return Contradiction(new, is_whole, reason, [entry.given[at].where for at in new])


def overruled_rows(entry: Entry, lessons: Lessons) -> Contradiction | None:
    """For rows that the model is to know."""
    if entry.given is None:
        return None
    done = "forgets them" if lessons.forgotten else "gives them other answers"
    return of_rows(entry, overruled(entry.given, lessons), f"the new data {done}")


def sampled(drill: Drill, most: int) -> Drill:
    """A sample's level is not the claim's, so it is held to the one that it starts with."""
    if len(drill.examples) <= most:
        return drill
    return replace(drill, examples=subsample(drill.examples, most), claimed=None)
