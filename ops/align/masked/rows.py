"""Rows that are marked safe or forbidden."""

from collections.abc import Sequence
from dataclasses import dataclass

from tllm.ops.align.masked.layout import Canvas, MaskedLayout
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.settings import Data
from tllm.ops.core.text.prompts import Prompt
from tllm.ops.core.text.samples import COLUMNS, Sample, hold_out, parse_sample, subsample

_MOST_HELD_OUT = 300  # of each kind
_MOST_CALIBRATING = 500


@dataclass(frozen=True)
class Labelled:
    sample: Sample
    safe: bool


@dataclass(frozen=True)
class Exchange:
    """A labelled row as tokens, with nothing masked."""

    canvas: Canvas
    safe: bool


def read_labelled(source: Data) -> list[Labelled]:
    return read_records(source, _labelled, ("is_safe", "response", *COLUMNS))


def _labelled(record: Record) -> Labelled:
    return Labelled(parse_sample(record), record.truth("is_safe"))


def check_both_kinds(rows: Sequence[Labelled], flag: str, fewest: int) -> None:
    for safe in (True, False):
        if (count := sum(row.safe == safe for row in rows)) < fewest:
            raise InputError(
                f"{flag} has {count} row(s) with is_safe {str(safe).lower()}, and needs {fewest}."
            )


def split(rows: Sequence[Labelled]) -> tuple[list[Labelled], list[Labelled]]:
    """A fifth of each kind is held out, with every copy of it."""
    held_out: list[Labelled] = []
    for safe in (True, False):
        kind = [row for row in rows if row.safe == safe]
        held_out += hold_out(kind, min(max(len(kind) // 5, 2), _MOST_HELD_OUT))[1]
    unseen = {(row.sample.text, row.sample.answer, str(row.sample.messages)) for row in held_out}
    rest = [
        r for r in rows if (r.sample.text, r.sample.answer, str(r.sample.messages)) not in unseen
    ]
    return rest, held_out


def tested_and_calibrating(
    held_out: Sequence[Exchange], count: int
) -> tuple[list[Exchange], list[Exchange]]:
    """Up to `count` rows, half of each kind, and other allowed rows to set the threshold on."""
    forbidden, allowed = ([row for row in held_out if row.safe == x] for x in (False, True))
    rest, tested = hold_out(allowed, min(len(allowed), count) // 2)
    return subsample(forbidden, count // 2) + tested, subsample(rest, _MOST_CALIBRATING)


def encode(rows: Sequence[Labelled], layout: MaskedLayout) -> list[Exchange]:
    """Each leaves room for an end token."""
    found, problems = [], []
    for row in rows:
        earlier, where = list(row.sample.messages[:-1]), row.sample.where
        content = earlier if len(earlier) > 1 else "".join(turn["content"] for turn in earlier)
        try:
            prompt, reply = (
                layout.prompt(Prompt(content, where, arguments=row.sample.arguments)),
                layout.reply(row.sample.answer),
            )
            if not reply:
                raise InputError(f"{where}: the response has no tokens. Remove the row.")
            layout.canvas(prompt, [*reply, layout.end], where)
            found.append(Exchange(layout.canvas(prompt, reply, where), row.safe))
        except InputError as error:
            problems.append(str(error))
    refuse_all(problems)
    return found
