"""A conversation as the text that the model's own chat template makes of it."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.progress import warn
from tllm.ops.core.text.conversations import REASONING_FIELDS, Message

_PROBE = "\ue000"  # a private-use character, which no template contains
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def _deep(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _deep(change, item) for key, item in value.items()}
    return [_deep(change, item) for item in value] if isinstance(value, list | tuple) else value


def _thinks(message: Message) -> bool:
    return "reasoning_content" in message or "</think>" in message["content"]


class Template:
    """`disguise` is applied to all of the user's text before the template sees it."""

    def __init__(
        self,
        tokenizer: Any,
        arguments: Mapping[str, Any],
        now: datetime,
        disguise: Callable[[str], str],
    ) -> None:
        self._tokenizer, self._arguments, self._disguise = tokenizer, arguments, disguise
        self._now = now

    @cached_property
    def _quiet(self) -> dict[str, bool]:
        """Where it only begins the reply with an empty thought, as in Qwen3, thinking is off.

        That is how the template words a reply with no reasoning, so prompts match training.
        """
        asked, off = [{"role": "user", "content": "a"}], {"enable_thinking": False}
        if not self._tokenizer.chat_template or "enable_thinking" not in self._source(None):
            return {}
        usual, quiet = (self._render(asked, given, True) for given in ({}, off))
        return off if quiet.startswith(usual) else {}

    @cached_property
    def _wants_parts(self) -> bool:
        """Some multimodal templates show a message only if it is a list of texts and images."""

        def shows(content: object) -> bool:
            asked, own = [{"role": "user", "content": content}], self._source(None)
            with suppress(Exception):
                text = self._tokenizer.apply_chat_template(asked, chat_template=own, tokenize=False)
                return _PROBE in text
            return False

        return not shows(_PROBE) and shows([{"type": "text", "text": _PROBE}])

    def _settled(self, messages: Sequence[Message], own: Mapping[str, Any]) -> dict[str, Any]:
        quiet = {} if any(map(_thinks, messages)) else self._quiet
        return {**quiet, **self._arguments, **_deep(self._disguise, own)}

    def _source(self, tools: object) -> str:
        """With the date written in, since the library lets no other clock through."""
        source = str(self._tokenizer.get_chat_template(tools=tools))
        return _CLOCK.sub(lambda call: repr(self._now.strftime(call[2])), source)

    def _render(self, messages: Sequence[Message], given: dict[str, Any], opened: bool) -> str:
        if not self._tokenizer.chat_template:
            raise InputError("This model has no chat template. Use plain prompts.")
        shown = _deep(self._disguise, messages)
        for message in shown:
            if self._wants_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "reasoning_content" in message:  # templates differ in their name for it
                message |= dict.fromkeys(REASONING_FIELDS, message["reasoning_content"])
        try:
            own = {"chat_template": self._source(given.get("tools")), "tokenize": False}
            own["add_generation_prompt"] = opened
            return str(self._tokenizer.apply_chat_template(shown, **own, **given))
        except Exception as error:
            raise InputError(f"The chat template refuses this: {first_line(error)}") from error

    def _check_shown(self, messages: Sequence[Message], own: Mapping[str, Any], text: str) -> None:
        """Templates skip, without a word, whatever they were not written for."""
        fields = {"tools", "tool_calls", "reasoning_content"} & {*own}.union(*messages)
        for name in sorted(fields):
            source = self._source(own.get("tools"))
            spellings = "|".join(REASONING_FIELDS) if name in REASONING_FIELDS else name
            if not re.search(rf"\b({spellings})\b", source):
                raise InputError(
                    f"this model's chat template has no place for '{name}'. Use a model whose "
                    f"template has, or leave it out with --ignore-column {name}."
                )
        for message in messages:
            said = self._disguise(message["content"].rpartition("</think>")[2])
            words = re.findall(r"(?<![/\w])[A-Za-z\d]+", said[-200:]) or [""]
            if max(words, key=len) in text:
                continue
            if "tool_calls" not in message:
                raise InputError(f"this model's chat template drops the {message['role']}'s text.")
            warn("This model's chat template leaves out what a turn says beside its tool calls.")

    def opened(self, messages: Sequence[Message], own: Mapping[str, Any]) -> str:
        """Up to the start of the next reply."""
        text = self._render(messages, self._settled(messages, own), True)
        self._check_shown(messages, own, text)
        return text

    def last_message_at(self, messages: Sequence[Message]) -> int:
        """The character of `opened` at which the last message's text begins."""
        probed = [*messages[:-1], {**messages[-1], "content": _PROBE}]
        return self._render(probed, self._settled(messages, {}), True).rindex(_PROBE)

    def finished(
        self, messages: Sequence[Message], own: Mapping[str, Any], replies: Sequence[int]
    ) -> tuple[str, list[tuple[int, int]]]:
        """The whole text, and the characters of each of the messages numbered in `replies`."""
        given = self._settled(messages, own)
        text = self._render(messages, given, False)
        self._check_shown(messages, own, text)
        return text, [self._span(text, messages, given, at) for at in replies]

    def _span(
        self, text: str, messages: Sequence[Message], given: dict[str, Any], at: int
    ) -> tuple[int, int]:
        """A reply is what changes when another takes its place.

        Rendering only what precedes it would not do: templates word a turn by what follows it.
        """
        calls = "tool_calls" in messages[at]
        if calls and text.startswith(so_far := self._render(messages[: at + 1], given, False)):
            # Some templates refuse a tool's result once its call is gone.
            text, messages = so_far, messages[: at + 1]
        probed = [*messages[:at], {"role": "assistant", "content": _PROBE}, *messages[at + 1 :]]
        before, _, after = self._render(probed, given, False).partition(_PROBE)
        start = shared_start(text, before)
        end = len(text) - shared_start(text[start:][::-1], after[::-1])
        if calls or _thinks(messages[at]):
            opening = self._render(messages[:at], given, True)
            start = min(start, len(opening)) if text.startswith(opening) else start
        return start, end


def shared_start(text: str, other: str) -> int:
    """How many characters the two begin with alike."""
    if text.startswith(other):
        return len(other)
    pairs = enumerate(zip(text, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), len(text))
