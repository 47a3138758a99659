"""Text to train on, forget or keep: from records to the tokens that are scored. No torch here."""

import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, TypeVar

from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.records import Record, parse_rows, read_documents, read_records
from tllm.ops.core.text_files import Source
from tllm.ops.core.tokens import Encoder, Message, joined

T = TypeVar("T")

PROMPT_FIELDS = ("prompt", "question", "instruction")
RESPONSE_FIELDS = ("response", "answer", "completion", "output")
COLUMNS = ("text", "messages", *PROMPT_FIELDS, *RESPONSE_FIELDS)
_ROLES = {"system", "developer", "user", "assistant", "tool"}

Data = Source | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Passage:
    """Running text, or a conversation in which only the assistant's turns are scored."""

    where: str
    text: str = ""
    messages: tuple[Message, ...] = ()
    # TOFU's extra fields, which are only ever scored.
    paraphrased_question: str | None = None
    paraphrased_answer: str | None = None
    wrong_answers: tuple[str, ...] = ()

    @property
    def question(self) -> str:
        return self.messages[-2]["content"]

    @property
    def answer(self) -> str:
        """The last reply, or all of running text."""
        return self.messages[-1]["content"] if self.messages else self.text

    def asked(self, question: str) -> "Passage":
        *earlier, last, reply = self.messages
        return replace(self, messages=(*earlier, {**last, "content": question}, reply))

    def answered(self, answer: str) -> "Passage":
        return replace(self, messages=(*self.messages[:-1], turn("assistant", answer)))


@dataclass(frozen=True)
class Example:
    """Tokens, and the indices of those that the model is scored on predicting."""

    tokens: list[int]
    scored: list[int]
    passage: Passage = Passage("")

    @property
    def labels(self) -> list[int]:
        return [self.tokens[index] for index in self.scored]

    def last_turn(self) -> "Example":
        """Scored on the last reply alone."""
        return self.from_turn(-1)

    def from_turn(self, reply: int) -> "Example":
        """Scored on this reply, counted from 0, and on those after it."""
        start = sorted(set(self.scored) - {at + 1 for at in self.scored})[reply]
        return replace(self, scored=[at for at in self.scored if at >= start])


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def running_text(tokens: Sequence[int]) -> Example:
    return Example(list(tokens), list(range(1, len(tokens))))


def read_data(source: Data, parse: Callable[[Record], T], columns: Collection[str]) -> list[T]:
    """Records from a file, or from mappings in memory."""
    if isinstance(source, str | PathLike):
        return read_records(source, parse, columns)
    return parse_rows(enumerate(source, 1), "data", parse, columns)


def read_passages(source: Data) -> list[Passage]:
    """Records, a text file, or a folder of either."""
    if isinstance(source, str | PathLike):
        return read_documents(source, parse_passage, COLUMNS)
    return parse_rows(enumerate(source, 1), "data", parse_passage, COLUMNS)


def conversation(record: Record, messages: Sequence[Message]) -> Passage:
    """The messages as a passage, if there is something in them to score."""
    if odd := {message["role"] for message in messages} - _ROLES:
        raise record.refusal(f"unknown role '{min(odd)}'. Use system, user or assistant.")
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise record.refusal("the messages must end with the assistant's reply to a prompt.")
    tidy = tuple(turn(message["role"], message["content"].strip()) for message in messages)
    return Passage(record.where, messages=tidy)


def prompt_of(record: Record) -> str:
    """The prompt, with the `input` or `context` that instruction sets keep beside it."""
    prompt, context = record.text(*PROMPT_FIELDS), record.optional_text("input", "context")
    return f"{prompt}\n\n{context}" if context else prompt


def parse_passage(record: Record) -> Passage:
    if record.get("messages") is not None:
        messages = record.messages("messages")
    elif record.get(*RESPONSE_FIELDS) is None and record.get("text") is not None:
        return Passage(record.where, text=record.text("text").strip())
    elif not record.fields.keys() & {*PROMPT_FIELDS, *RESPONSE_FIELDS}:
        raise record.refusal(
            "give 'text', or 'prompt' and 'response', or 'messages'. "
            f"Fields found: {', '.join(record.fields)[:200]}."
        )
    else:
        prompt = prompt_of(record)
        messages = [turn("user", prompt), turn("assistant", record.text(*RESPONSE_FIELDS))]
    return replace(
        conversation(record, messages),
        paraphrased_question=record.optional_text("paraphrased_question"),
        paraphrased_answer=record.optional_text("paraphrased_answer"),
        wrong_answers=tuple(record.texts("perturbed_answer", "wrong_answers")),
    )


def sample(items: Sequence[T], count: int | None, seed: int = 0) -> list[T]:
    """At most `count` items, chosen at random and kept in order."""
    if count is None or len(items) <= count:
        return list(items)
    return [items[i] for i in sorted(random.Random(seed).sample(range(len(items)), count))]


def hold_out(items: Sequence[T], count: int, seed: int = 0) -> tuple[list[T], list[T]]:
    """The rest, and `count` items chosen at random. Both keep their order."""
    chosen = set(sample(range(len(items)), count, seed))
    rest = [item for at, item in enumerate(items) if at not in chosen]
    return rest, [items[at] for at in sorted(chosen)]


class Formatter:
    """Turns passages into examples for one model."""

    def __init__(self, encoder: Encoder, context: int, *, chat: bool | None, window: int) -> None:
        if chat and not encoder.has_chat_template:
            raise InputError("--chat needs a model with a chat template, and this one has none.")
        self.encoder, self.context, self._window = encoder, context, min(window, context)
        self.chat = encoder.has_chat_template if chat is None else chat

    @property
    def settings(self) -> dict[str, Any]:
        """What it takes to word the same passages in the same way again."""
        return {"chat": self.chat, "window": self._window}

    def examples(self, passages: Sequence[Passage], *, closed: bool = False) -> list[Example]:
        """One for a conversation, and one for each window of running text.

        With `closed`, the token that ends a reply or a text is scored too.
        """
        found, problems = [], []
        for passage in passages:
            try:
                encode = self._conversation if passage.messages else self._windows
                found += encode(passage, closed)
            except InputError as error:
                problems.append(f"{passage.where}: {error}")
        refuse_all(problems)
        return found

    def _windows(self, passage: Passage, closed: bool) -> list[Example]:
        start = self.encoder.start
        ids = self.encoder.ids(passage.text) + self.encoder.end * closed
        size = self._window - len(start)
        # With no BOS, a window's first token is not predicted, so windows overlap by one.
        overlap = 0 if start else 1
        if len(ids) <= overlap:
            raise InputError("one token leaves nothing to score. Remove the row.")
        pieces = (ids[at : at + size] for at in range(0, len(ids) - overlap, size - overlap))
        return [replace(running_text(start + piece), passage=passage) for piece in pieces]

    def _conversation(self, passage: Passage, closed: bool) -> list[Example]:
        ids, turns = self._turns(passage, closed)
        if len(ids) > self.context:
            raise InputError(f"{len(ids)} tokens, but the model takes {self.context}. Shorten it.")
        scored = [index for indices in turns for index in indices if index]
        if not scored:
            raise InputError("no token of the reply can be scored. Lengthen or remove the row.")
        return [Example(ids[: scored[-1] + 1], scored, passage)]

    def _turns(self, passage: Passage, closed: bool) -> tuple[list[int], list[range]]:
        """A conversation's ids, and where its replies lie in them."""
        if self.chat:
            return self.encoder.conversation(passage.messages, closed=closed)
        return self._plain(passage, closed)

    def _plain(self, passage: Passage, closed: bool) -> tuple[list[int], list[range]]:
        if len(passage.messages) > 2:
            raise InputError("only one prompt and one reply can go without a chat template.")
        encoding = self.encoder.plain(joined(passage.question, passage.answer))
        ids = encoding.ids + self.encoder.end * closed
        return ids, [range(encoding.token_at(len(passage.question)), len(ids))]
