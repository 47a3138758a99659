"""Text to train on, forget or keep: running text or a conversation. No torch here."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tllm.ops.core.data.benchmarks import from_rwku
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_documents
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Data
from tllm.ops.core.text.conversations import (
    LIST_FIELDS,
    PROMPT_FIELDS,
    RESPONSE_FIELDS,
    Conversation,
    Turn,
    is_generated,
    is_scored,
    read_conversation,
)

T = TypeVar("T")

COLUMNS = ("text", "messages", *PROMPT_FIELDS, *RESPONSE_FIELDS, *LIST_FIELDS[1:], "chosen")
_ATTACHED = re.compile(r"[.:!?)\]]|['\u2019](s|t|d|m|re|ve|ll)\b")  # follows a word with no space


@dataclass(frozen=True, slots=True)
class Alternatives:
    """TOFU's extra fields, which are only ever scored."""

    question: str | None = None  # a paraphrase, as is the answer
    answer: str | None = None
    wrong_answers: tuple[str, ...] = ()


_NONE = Alternatives()


@dataclass(frozen=True, slots=True)
class Sample(Conversation):
    """Running text, or a conversation in which only the assistant's turns are scored."""

    text: str = ""
    is_unfinished: bool = False  # the text goes on in the next sample
    alternatives: Alternatives = _NONE
    lead: str = ""  # what the text continues, which is not scored

    @property
    def question(self) -> str:
        return str(self.messages[-2]["content"])

    @property
    def answer(self) -> str:
        """The last reply, or all of running text."""
        return str(self.messages[-1]["content"]) if self.messages else self.text

    @property
    def whole(self) -> str:
        """All its text, scored or not."""
        parts = (self.lead, self.text, *(message["content"] for message in self.messages))
        return "\n".join(filter(None, parts))

    def asked(self, question: str) -> "Sample":
        *earlier, last, reply = self.messages
        return replace(self, messages=(*earlier, {**last, "content": question}, reply))

    def answered(self, answer: str) -> "Sample":
        return replace(self, messages=(*self.messages[:-1], Turn("assistant", answer)))

    def scored_from(self, at: int) -> "Sample":
        """With no weight on the replies before that message."""
        earlier = ({**m, "weight": 0} if is_scored(m) else m for m in self.messages[:at])
        return replace(self, messages=(*earlier, *self.messages[at:]))

    def trimmed(self) -> "Sample":
        """Without the whitespace around each text."""
        messages = tuple({**m, "content": m["content"].strip()} for m in self.messages)
        return replace(self, text=self.text.strip(), messages=messages)


def as_sample(record: Record, found: Conversation) -> Sample:
    """The conversation, if there is something in it to score."""
    roles = [message["role"] for message in found.messages]
    if len(roles) < 2 or roles[-1] != "assistant":
        raise record.refusal("the messages must end with the assistant's reply to a prompt.")
    return Sample(found.where, found.messages, found.arguments, found.verbatim)


def parse_sample(record: Record, replies: Sequence[str] = RESPONSE_FIELDS) -> Sample:
    if record.has("text") and not (record.has(*LIST_FIELDS, *replies) or is_generated(record)):
        return Sample(record.where, text=record.text("text"), is_unfinished=record.is_unfinished)
    if not record.fields.keys() & {*LIST_FIELDS, *PROMPT_FIELDS, *replies}:
        raise record.refusal(
            "give 'text', or 'prompt' and 'response', or 'messages', or name your columns with "
            f"--column ROLE=NAME. Fields found: {', '.join(record.fields)[:200]}."
        )
    found = read_conversation(record, replies)
    if not record.has(*LIST_FIELDS) and "user" not in (m["role"] for m in found.messages):
        record.text(*PROMPT_FIELDS)  # which says what is missing
    if not record.has(*LIST_FIELDS) and found.messages[-1]["role"] != "assistant":
        record.text(*replies)
    sample = as_sample(record, found)
    others = Alternatives(
        record.optional_text("paraphrased_question"),
        record.optional_text("paraphrased_answer"),
        tuple(record.texts("perturbed_answer", "wrong_answers")),
    )
    return sample if others == _NONE else replace(sample, alternatives=others)


def parse_sft_sample(record: Record) -> Sample | None:
    """Of preference data, only what is preferred: the `chosen` reply, or a row labelled true."""
    if record.has("chosen") and not record.has(*RESPONSE_FIELDS):
        record.used.update(("rejected", "messages"))
        return parse_sample(record.with_fields({"messages": None}), ("chosen",))
    sample = parse_sample(record)
    is_judged = sample.messages and record.has("label")
    # Other labels, numbers among them, may as well be classes, and stay unused.
    if is_judged and str(record.fields["label"]).strip().lower() in {"true", "false"}:
        return sample if record.truth("label") else None
    return sample


def _parse_published(record: Record, *, to_learn: bool = False) -> Sample | None:
    """The layouts of the MUSE and RWKU benchmarks, beside the usual ones."""
    usual = record.fields.keys() & COLUMNS
    if usual == {"prompt"} and "gt" in record.fields:
        lead, text = record.text("prompt"), record.text("gt")
        record.restated(completion=text)
        # MUSE cut its text between tokens, and kept no space at the cut.
        return Sample(record.where, verbatim=bool(_ATTACHED.match(text)), text=text, lead=lead)
    record = from_rwku(record, usual, to_learn=to_learn)
    return parse_sft_sample(record) if to_learn else parse_sample(record)


def read_samples(source: Data) -> list[Sample]:
    """Records, a text file, or a folder of either."""
    return read_documents(source, _parse_published, COLUMNS)


def read_sft_samples(source: Data) -> list[Sample]:
    """As `read_samples`, for text that the model is to learn or keep."""
    counts = {"paired": 0, "false": 0}

    def parse(record: Record) -> Sample | None:
        sample = _parse_published(record, to_learn=True)
        counts["paired"] += "rejected" in record.used
        counts["false"] += sample is None
        return sample

    samples = read_documents(source, parse, COLUMNS)
    if counts["paired"]:
        warn("Only the 'chosen' replies are imitated. `tllm align dpo` uses 'rejected' too.")
    if counts["false"]:
        warn(f"{counts['false']} row(s) are labelled false, and were left out.")
    return samples


def subsample(items: Sequence[T], count: int | None, seed: int = 0) -> list[T]:
    """At most `count` items, chosen at random and kept in order."""
    if count is None or len(items) <= count:
        return list(items)
    return [items[i] for i in sorted(random.Random(seed).sample(range(len(items)), count))]


def limited(items: Sequence[T], count: int | None) -> Sequence[T]:
    """As `subsample`, but with no limit the items are not copied."""
    return items if count is None else subsample(items, count)


def hold_out(items: Sequence[T], count: int, seed: int = 0) -> tuple[list[T], list[T]]:
    """The rest, and `count` items chosen at random. Both keep their order."""
    chosen = set(subsample(range(len(items)), count, seed))
    rest = [item for at, item in enumerate(items) if at not in chosen]
    return rest, [items[at] for at in sorted(chosen)]
