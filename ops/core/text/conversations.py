"""The one conversation type, and the layouts that it is read from. No torch here."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from tllm.ops.core.data.record import Record

Message = Mapping[str, Any]  # as `apply_chat_template` takes it, perhaps with a `weight` of 0

PROMPT_FIELDS = ("prompt", "question", "instruction")
RESPONSE_FIELDS = ("response", "answer", "completion", "output")
LIST_FIELDS = ("messages", "conversations", "conversation")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
NO_ARGUMENTS: Mapping[str, Any] = MappingProxyType({})
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(["gpt", "model", "bot", "function_call"], "assistant")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):(?: |\Z)")
_TEXT_PARTS = {"text", "input_text", "output_text"}


class Turn(Mapping[str, str]):
    """A message that is only text. A million rows of dicts would take far more memory."""

    __slots__ = ("content", "role")

    def __init__(self, role: str, content: str) -> None:
        self.role, self.content = role, content

    def __getitem__(self, key: str) -> str:
        if key not in self.__slots__:
            raise KeyError(key)
        return self.role if key == "role" else self.content

    def __iter__(self) -> Iterator[str]:
        return iter(("role", "content"))

    def __len__(self) -> int:
        return 2

    def __repr__(self) -> str:
        return repr(dict(self))


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages, and what else the chat template is given for them, such as `tools`."""

    where: str
    messages: tuple[Message, ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=lambda: NO_ARGUMENTS)
    verbatim: bool = False  # as plain text, the reply follows its prompt with nothing between

    @property
    def is_one_prompt(self) -> bool:
        """Whether it needs no chat template."""
        return [m["role"] for m in self.messages] == ["user"] and not self.arguments

    def without_reply(self) -> "Conversation":
        replied = bool(self.messages) and self.messages[-1]["role"] == "assistant"
        return replace(self, messages=self.messages[:-1]) if replied else self


def _decoded(record: Record, name: str, value: Any) -> Any:
    """A table's cell, and some data sets' fields, hold JSON as text."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise record.refusal(f"'{name}' is not valid JSON ({error}).") from None


def _content(turn: Record) -> str:
    turn.used.update(("content", "value"))
    value = turn.fields.get("content", turn.fields.get("value"))
    if not isinstance(value, list):
        return "" if value is None else turn.as_text(value, "content")
    parts = [part if isinstance(part, dict) else {"text": part} for part in value]
    if odd := [str(p["type"]) for p in parts if str(p.get("type", "text")) not in _TEXT_PARTS]:
        raise turn.refusal(f"a message has a part of type '{odd[0]}', and only text can be read.")
    return "".join(turn.as_text(part.get("text") or "", "text") for part in parts)


def _listed(record: Record, name: str, value: Any) -> list[dict[str, Any]]:
    value = _decoded(record, name, value)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise record.refusal(f"'{name}' must be a list of records.")
    return items


def _tool_calls(turn: Record, value: Any) -> list[dict[str, Any]]:
    """OpenAI keeps a call's arguments as JSON text, and templates want them as a mapping."""
    calls = []
    for call in _listed(turn, "tool_calls", value):
        wrapped = call if "function" in call else {"type": "function", "function": call}
        (function, *_) = _listed(turn, "function", wrapped["function"] or {})
        if "name" not in function:
            raise turn.refusal("a tool call has no 'name'.")
        arguments = _decoded(turn, "arguments", function.get("arguments") or {})
        calls.append(wrapped | {"function": function | {"arguments": arguments}})
    return calls


def _message(turn: Record) -> Message:
    written = turn.text("role", "from").strip().lower()
    if written not in _ROLES:
        raise turn.refusal(f"unknown role '{written}'. Use system, user, assistant or tool.")
    role, content, more = _ROLES[written], _content(turn), dict[str, Any]()
    if written == "function_call":  # ShareGPT gives a call a turn of its own
        content, more["tool_calls"] = "", _tool_calls(turn, content)
    elif calls := turn.get("tool_calls", "function_call"):
        more["tool_calls"] = _tool_calls(turn, calls)
    if reasoning := turn.optional_text(*REASONING_FIELDS):
        more["reasoning_content"] = reasoning
    more |= {name: text for name in ("name", "tool_call_id") if (text := turn.optional_text(name))}
    if turn.has("weight") and (weight := turn.number("weight")) != 1:
        if weight:
            raise turn.refusal(f"a turn's 'weight' must be 0 or 1, not {weight:g}.")
        more["weight"] = 0
    if role == "assistant" and not content.strip() and "tool_calls" not in more:
        raise turn.refusal("a reply's 'content' is empty. Fill it in, or remove the turn.")
    return {"role": role, "content": content} | more if more else Turn(role, content)


def _is_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.match(r'\s*\[\s*\{\s*"(role|from|content)"\s*:', value))
    return isinstance(value, list)


def _messages(record: Record, name: str, value: Any) -> list[Message]:
    return [_message(record.part(name, item)) for item in _listed(record, name, value)]


def _transcript(text: str) -> list[Message]:
    """HH-RLHF's turns. Empty if the text is no such transcript."""
    before, *rest = _SPEAKER.split(text)
    if before or rest[:1] != ["Human"] or "Assistant" not in rest[::2]:
        return []
    turns = zip(rest[::2], rest[1::2], strict=True)
    return [Turn(_ROLES[speaker.lower()], said) for speaker, said in turns if said.strip()]


def _history(record: Record) -> list[Message]:
    """Messages, or Alpaca's pairs of a prompt and its reply."""
    value = _decoded(record, "history", record.get("history")) or []
    if not isinstance(value, list) or not all(isinstance(item, list) for item in value):
        return _messages(record, "history", value)
    if any(len(pair) != 2 for pair in value):
        raise record.refusal("'history' must hold pairs of a prompt and its reply.")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in value)
    return [Turn(role, record.as_text(text, "history")) for pair in turns for role, text in pair]


def with_history(record: Record, messages: Sequence[Message]) -> list[Message]:
    """After the row's `system` and `history`. A second, other system prompt stays unused."""
    messages, names = [*_history(record), *messages], ("system", "system_prompt")
    if not messages or messages[0]["role"] != "system":
        system = record.optional_text(*names)
        return [Turn("system", system), *messages] if system else messages
    record.used.update(name for name in names if record.fields.get(name) == messages[0]["content"])
    return messages


def prompt_of(record: Record, names: Sequence[str] = PROMPT_FIELDS) -> str:
    """With any `instruction` before it, and the `input` or `context` of instruction sets after."""
    prompt = record.text(*names)
    instruction = record.optional_text("instruction") if record.has("instruction") else None
    parts = [instruction if instruction != prompt else None, prompt]
    return "\n\n".join(filter(None, [*parts, record.optional_text("input", "context")]))


def _prompt(record: Record) -> list[Message]:
    if name := next((name for name in LIST_FIELDS if record.has(name)), None):
        return _messages(record, name, record.get(name))
    if not record.has(*PROMPT_FIELDS):
        return []
    if _is_messages(value := record.get(*PROMPT_FIELDS)):
        return _messages(record, "prompt", value)
    prompt = prompt_of(record)
    return _transcript(prompt) or [Turn("user", prompt)]


def _reply(record: Record, names: Sequence[str]) -> list[Message]:
    if (value := record.get(*names)) is None:
        return []
    if _is_messages(value):
        return _messages(record, names[0], value)
    text = record.as_text(value, names[0])
    return _transcript(text) or [Turn("assistant", text)]


def _arguments(record: Record) -> Mapping[str, Any]:
    found: dict[str, Any] = {}
    if given := record.get("chat_template_kwargs"):
        (found, *_) = _listed(record, "chat_template_kwargs", given)
    if (tools := record.get("tools", "functions")) and (listed := _listed(record, "tools", tools)):
        wrapped = (t if "function" in t else {"type": "function", "function": t} for t in listed)
        found = found | {"tools": list(wrapped)}
    return found or NO_ARGUMENTS


def _note_repeats(record: Record, messages: Sequence[Message]) -> None:
    """Data sets often keep a turn, or all of them as one text, in a field of its own too."""
    for name in record.fields.keys() - record.used if messages else ():
        if isinstance(value := record.fields[name], str) and name != "label":
            said = [message["content"].strip() for message in messages]
            if value.strip() in said or (name == "text" and said[-1] in value):
                record.used.add(name)


def is_generated(record: Record) -> bool:
    """Whether it is a row of `tllm generate`, whose `text` is the reply."""
    return "finish" in record.fields and record.has("prompt", "messages")


def read_conversation(
    record: Record, replies: Sequence[str] = RESPONSE_FIELDS, *, mask_prompt: bool = True
) -> Conversation:
    """In any layout. It has no messages if the row has none of the fields.

    `replies` name the field that answers the prompt. With `mask_prompt`, as in TRL, replies within
    a prompt that is a list get the weight 0.
    """
    generated = is_generated(record) and not record.has(*replies)
    reply = _reply(record, ("text",) if generated else replies)
    if reply and reply[0]["role"] != "assistant":  # it carries its own prompt
        messages = reply
        prompt = _prompt(record)
        shared = [m for m in prompt if m["role"] != "assistant"]
        if any(m["content"] not in [own["content"] for own in reply] for m in shared):
            messages = [*prompt, *reply]
    else:
        prompt = _prompt(record)
        if reply and prompt and prompt[-1]["role"] == "assistant":
            raise record.refusal("its messages end with a reply, and it has another. Keep one.")
        if reply and mask_prompt:
            prompt = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in prompt]
        messages = [*prompt, *reply]
    messages = with_history(record, messages) if messages else []
    _note_repeats(record, messages)
    if generated:
        record.used.update(("finish", "tokens"))
    return Conversation(record.where, tuple(messages), _arguments(record), generated)
