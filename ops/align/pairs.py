"""Preference pairs: given as such, or made from replies that are labelled true and false."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Data
from tllm.ops.core.text.conversations import PROMPT_FIELDS, Conversation, Turn, read_conversation
from tllm.ops.core.text.examples import Examples, Formatter
from tllm.ops.core.text.samples import COLUMNS, Sample, as_sample, parse_sample
from tllm.ops.core.text.templates import shared_start

Pair = tuple[Sample, Sample]  # chosen, rejected
_SIDES = ("chosen", "rejected")


def read_pairs(source: Data) -> list[Pair]:
    unpaired: dict[str, tuple[list[Sample], list[Sample]]] = {}

    def parse(record: Record) -> list[Pair]:
        if record.has(*_SIDES) or not record.has("label"):
            return [_pair(record)]
        if not (sample := parse_sample(record)).messages:
            raise record.refusal("give 'prompt', 'completion' and 'label', or a pair.")
        sides = unpaired.setdefault(str((sample.messages[:-1], sample.arguments)), ([], []))
        sides[not record.truth("label")].append(sample)
        return []

    pairs = [pair for found in read_records(source, parse, (*_SIDES, *COLUMNS)) for pair in found]
    pairs += [(a, b) for good, bad in unpaired.values() for a in good for b in bad]
    if not pairs:
        raise InputError("No prompt has both a reply labelled true and one labelled false.")
    if alone := sum(len(good + bad) for good, bad in unpaired.values() if not (good and bad)):
        warn(f"{alone} row(s) have no reply of the other label to pair with, and were left out.")
    return pairs


def shared_turns(pair: Pair) -> int:
    """How many messages the two sides begin with alike."""
    both = zip(*(side.messages for side in pair), strict=False)
    return len(list(takewhile(lambda two: two[0] == two[1], both)))


def pair_examples(words: Formatter, pairs: Sequence[Pair]) -> Examples:
    """Chosen and rejected by turns, scored from the reply at which they part."""
    sides = [side.scored_from(shared_turns(pair)) for pair in pairs for side in pair]
    return words.examples(sides, closed=True)


def _pair(record: Record) -> Pair:
    for side in _SIDES:
        if not record.has(side):
            record.text(side)  # which says what is missing
    # Beside a pair, `messages` is often a copy of the chosen side.
    if record.has("messages") and record.fields["messages"] == record.fields["chosen"]:
        record.used.add("messages")
        record = record.with_fields({"messages": None})
    found = [read_conversation(record, (side,), mask_prompt=False) for side in _SIDES]
    first, second = ([{**m, "content": m["content"].rstrip()} for m in s.messages] for s in found)
    if first == second:
        raise record.refusal("'chosen' and 'rejected' are the same. Remove the row.")
    if all(len(side.messages) == 1 for side in found):
        found = _with_implicit_prompt(record, found)
    pair = as_sample(record, found[0]), as_sample(record, found[1])
    at = shared_turns(pair)
    if not all(at < len(s.messages) and s.messages[at]["role"] == "assistant" for s in pair):
        raise record.refusal("'chosen' and 'rejected' must answer the same prompt.")
    return pair


def _with_implicit_prompt(record: Record, sides: list[Conversation]) -> list[Conversation]:
    """As in TRL, two texts with no prompt have the words that they begin with alike."""
    texts = [side.messages[0]["content"] for side in sides]
    shared = re.match(r"(?s).*\S(?=\s)", texts[0][: shared_start(*map(str.rstrip, texts))])
    prompt = shared[0] if shared else record.text(*PROMPT_FIELDS)
    turns = ((Turn("user", prompt), Turn("assistant", text[len(prompt) :])) for text in texts)
    return [replace(side, messages=own) for side, own in zip(sides, turns, strict=True)]
