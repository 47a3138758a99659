"""Preference pairs, with each part as text or as messages."""

from tllm.ops.core.passages import (
    PROMPT_FIELDS,
    Data,
    Passage,
    conversation,
    prompt_of,
    read_data,
    turn,
)
from tllm.ops.core.records import Record
from tllm.ops.core.tokens import Message

Pair = tuple[Passage, Passage]  # chosen, rejected
_COLUMNS = ("chosen", "rejected", *PROMPT_FIELDS)


def read_pairs(source: Data) -> list[Pair]:
    return read_data(source, _pair, _COLUMNS)


def _pair(record: Record) -> Pair:
    chosen, rejected = (conversation(record, _messages(record, side)) for side in _COLUMNS[:2])
    if chosen.messages[:-1] != rejected.messages[:-1]:
        raise record.refusal("'chosen' and 'rejected' must answer the same prompt.")
    if chosen.answer == rejected.answer:
        raise record.refusal("'chosen' and 'rejected' are the same. Remove the row.")
    return chosen, rejected


def _messages(record: Record, side: str) -> list[Message]:
    listed = isinstance(record.get(side), list)
    reply = record.messages(side) if listed else [turn("assistant", record.text(side))]
    if len(reply) > 1:  # it carries its own prompt
        return reply
    if isinstance(record.get("prompt"), list):
        return [*record.messages("prompt"), *reply]
    return [turn("user", prompt_of(record)), *reply]
