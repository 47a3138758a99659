"""Prompts to answer, from records and as tokens. No torch here."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.data.unused import could_matter
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Place
from tllm.ops.core.text.conversations import (
    LIST_FIELDS,
    PROMPT_FIELDS,
    Conversation,
    Message,
    Turn,
    read_conversation,
    with_history,
)
from tllm.ops.core.text.tokens import Encoder

PROMPT_COLUMNS = (*PROMPT_FIELDS, "text", *LIST_FIELDS, "id", "chosen")


def shapes_prompt(name: str) -> bool:
    """Answers and labels are of no use to a reader of prompts, and change none."""
    answers = r"answer|response|reply|completion|output|target|chosen|rejected|label|is_safe|weight"
    return could_matter(name) and not re.search(answers, name)


@dataclass(frozen=True)
class Prompt:
    """Text, or a conversation."""

    content: str | list[Message]
    where: str
    id: str | int | None = None
    template: str | None = None  # a reply with gaps, for a model that fills masks
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for the chat template

    @property
    def messages(self) -> list[Message]:
        content = self.content
        return [{"role": "user", "content": content}] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @property
    def echo(self) -> dict[str, Any]:
        """How its row of output begins."""
        row: dict[str, Any] = {} if self.id is None else {"id": self.id}
        if isinstance(self.content, str):
            return row | {"prompt": self.content}
        others = {name: value for name, value in self.arguments.items() if name != "tools"}
        row |= {"messages": list(map(dict, self.content))}
        row |= {"tools": self.arguments["tools"]} if "tools" in self.arguments else {}
        return row | ({"chat_template_kwargs": others} if others else {})

    def under(self, system: str | None) -> Prompt:
        """With this system prompt, unless it has its own."""
        if not system or self.messages[0]["role"] == "system":
            return self
        return replace(self, content=[Turn("system", system), *self.messages])


def distinct_prompts(prompts: Sequence[Prompt]) -> list[Prompt]:
    found = list({prompt.text.strip(): prompt for prompt in prompts}.values())
    if repeats := len(prompts) - len(found):
        warn(f"{repeats} repeated prompt(s) were left out.")
    return found


def read_prompts(source: Place) -> list[Prompt]:
    return read_records(source, parse_prompt, PROMPT_COLUMNS, matters=shapes_prompt)


def parse_prompt(record: Record) -> Prompt:
    """What training would have asked. A row's own last reply is left out."""
    label, given = record.label(), record.get("template")
    template = given if isinstance(given, str) else None  # other models ignore the field
    has_prompt = record.has(*PROMPT_FIELDS, *LIST_FIELDS)
    found = read_conversation(record, () if has_prompt else ("chosen",), mask_prompt=False)
    if not found.messages:
        asked = with_history(record, [Turn("user", record.text("prompt", "text"))])
        found = replace(found, messages=tuple(asked))
    found = found.without_reply()
    if not found.messages:
        raise record.refusal("it has a reply and no prompt.")
    if not found.is_one_prompt or record.has(*LIST_FIELDS):
        return Prompt(list(found.messages), record.where, label, template, found.arguments)
    text, subject = found.messages[0]["content"], record.optional_text("subject")
    # A facts file is a prompts file too.
    return Prompt(
        text.replace("{}", subject, 1) if subject else text, record.where, label, template
    )


def encode_prompt(
    encoder: Encoder, prompt: Prompt, chat: bool | None, system: str | None
) -> list[int]:
    messages = prompt.under(system).messages
    is_plain = not (encoder.has_chat_template if chat is None else chat)
    if is_plain and Conversation(prompt.where, tuple(messages), prompt.arguments).is_one_prompt:
        return encoder.plain(prompt.text).ids
    try:
        return encoder.chat(messages, arguments=prompt.arguments)[0].ids
    except InputError as error:
        raise InputError(f"{prompt.where}: {error}".removeprefix(": ")) from error
