"""Steering pairs: the same text with and without a topic. No torch here."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Data
from tllm.ops.core.text.conversations import Turn
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.tokens import Encoder, common_length

_WITH, _WITHOUT = ("with", "positive"), ("without", "negative")
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.25, 24, 4
_REQUEST = "Tell me something."


@dataclass(frozen=True)
class Pair:
    with_topic: str
    without: str
    where: str = ""


@dataclass(frozen=True)
class Contrast:
    """A pair in tokens. Each side is scored from where the two part."""

    pair: Pair
    with_topic: Example
    without: Example
    words: Example  # `with_topic`, less the ending that the sides share
    other_words: Example  # `without`, likewise


def read_pairs(sources: Sequence[Data]) -> dict[str, list[Pair]]:
    """By topic. A row that names none takes its file's name."""
    topics: dict[str, dict[tuple[str, str], Pair]] = {}
    spellings: dict[str, str] = {}
    columns = (*_WITH, *_WITHOUT, "topic")
    for source in sources:
        rows = read_records(source, _pair, columns, name="pairs")
        default = Path(source).name.split(".")[0] if isinstance(source, str | PathLike) else ""
        if len({topic is None for topic, _ in rows}) > 1:
            blank = (pair.where for topic, pair in rows if topic is None)
            refuse_all(
                [f"{where}: other rows name a 'topic', and this does not." for where in blank]
            )
        for topic, pair in rows:
            name = topic or default.strip("-") or "topic"
            known = topics.setdefault(spellings.setdefault(name.casefold(), name), {})
            first = known.setdefault((pair.with_topic, pair.without), pair)
            if first is not pair:
                warn(f"{pair.where} repeats {first.where}, and is left out.")
    return {topic: list(pairs.values()) for topic, pairs in topics.items()}


def _pair(record: Record) -> tuple[str | None, Pair]:
    sides = record.text(*_WITH).strip(), record.text(*_WITHOUT).strip()
    if sides[0].split() == sides[1].split():
        raise record.refusal("'with' and 'without' are identical. Take the topic out of 'without'.")
    topic = record.optional_text("topic")
    return topic and topic.strip(), Pair(*sides, record.where)


def split(pairs: Sequence[Contrast], seed: int) -> tuple[list[Contrast], list[Contrast]]:
    """Those to fit on, and those held out: none, if there are too few."""
    count = min(round(_HELD_OUT_SHARE * len(pairs)), _MOST_HELD_OUT) * (
        len(pairs) >= _FEWEST_TO_SPLIT
    )
    shuffled = random.Random(seed).sample(list(pairs), len(pairs))
    return shuffled[count:], shuffled[:count]


class PairFormatter:
    """Texts as the model would say them: as its reply, or as the start of a document."""

    def __init__(self, encoder: Encoder, context: int, chat: bool | None) -> None:
        if chat and not encoder.has_chat_template:
            raise InputError("--chat needs a model with a chat template, and this one has none.")
        self.encoder, self.context = encoder, context
        self.chat = encoder.has_chat_template if chat is None else chat

    def said(self, text: str) -> Example:
        """Scored on all of the text. Something always precedes it: a first token's state is odd."""
        if self.chat:
            encoding, start = self.encoder.chat([Turn("user", _REQUEST)], text)
            ids, first = encoding.ids, encoding.token_at(start)
        else:
            lead = self.encoder.start or self.encoder.end or self.encoder.ids("\n")
            ids, first = lead + self.encoder.ids(text), len(lead)
        return Example(ids, list(range(first, len(ids))))

    def asked(self, text: str) -> list[int]:
        """As `tllm generate` would word it."""
        worded = (
            self.encoder.chat([Turn("user", text)])[0] if self.chat else self.encoder.plain(text)
        )
        return worded.ids

    def contrast(self, pair: Pair) -> Contrast:
        first, second = self.said(pair.with_topic).tokens, self.said(pair.without).tokens
        if first == second:
            raise InputError(f"{pair.where}: the model reads both sides as identical. Reword one.")
        longest = max(map(len, (first, second, *map(self.asked, (pair.with_topic, pair.without)))))
        if longest > self.context:
            raise InputError(f"{pair.where}: {longest} tokens, but the model takes {self.context}.")
        start = common_length(first, second)
        ending = common_length(first[start:][::-1], second[start:][::-1])
        words = (side[: max(len(side) - ending, start + 1)] for side in (first, second))
        return Contrast(pair, *(_from(tokens, start) for tokens in (first, second, *words)))

    def contrasts(self, pairs: Sequence[Pair]) -> list[Contrast]:
        found, problems = [], []
        for pair in pairs:
            try:
                found.append(self.contrast(pair))
            except InputError as error:
                problems.append(str(error))
        refuse_all(problems)
        return found


def _from(tokens: list[int], start: int) -> Example:
    """At least the last token is scored, since one side may only add to the other."""
    return Example(tokens, list(range(min(start, len(tokens) - 1), len(tokens))))
