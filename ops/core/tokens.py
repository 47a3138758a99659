"""Text to tokens, plain or as a chat. Users' text is never read as a special token."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tllm.ops.core.errors import InputError, first_line

Message = Mapping[str, str]
_SLOT = "\ue000{}\ue001"  # private-use characters, which no template contains
_SLOTS = re.compile("\ue000(\\d+)\ue001")


@dataclass(frozen=True)
class Encoding:
    """Token ids, and the character at which each ends."""

    ids: list[int]
    ends: list[int]

    def token_at(self, character: int) -> int:
        """Index of the first token that covers the character."""
        return next(i for i, end in enumerate(self.ends) if end > character)

    def last_token_before(self, character: int) -> int:
        """Index of the last token of the text up to the character. One letter can take several."""
        first = self.token_at(character - 1)
        return first + self.ends[first:].count(self.ends[first]) - 1


class Encoder:
    """A tokenizer with tllm's rules applied."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._templates: dict[tuple[str, ...], str] = {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @cached_property
    def start(self) -> list[int]:
        """What the tokenizer puts before plain text: BOS, or nothing."""
        marked = self._tokenizer("a").input_ids
        return list(marked[: marked.index(self.ids("a")[0])])

    @cached_property
    def _specials(self) -> set[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return {token.content for token in added if token.special}

    def _encode(self, text: str, *, literal: bool) -> Encoding:
        encoded = self._tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=literal,
            return_offsets_mapping=True,
            verbose=False,
        )
        return Encoding(encoded.input_ids, [end for _, end in encoded.offset_mapping])

    def ids(self, text: str) -> list[int]:
        """Ids of running text, with nothing before them."""
        return self._encode(text, literal=True).ids

    def plain(self, text: str) -> Encoding:
        """Text at the start of a document."""
        body = self._encode(text, literal=True)
        return Encoding(self.start + body.ids, [0] * len(self.start) + body.ends)

    def chat(self, messages: Sequence[Message], answer: str = "") -> tuple[Encoding, int, int]:
        """A conversation and the start of the assistant's reply.

        Also gives the characters at which the last message and the reply begin.
        """
        pieces = _SLOTS.split(self._template(tuple(message["role"] for message in messages)))
        pieces[1::2] = [messages[int(index)]["content"] for index in pieces[1::2]]
        last, reply = sum(map(len, pieces[:-2])), sum(map(len, pieces))
        pieces.append(answer)
        written = [*pieces[1::2]]
        if not any(special in text for special in self._specials for text in written):
            return self._encode("".join(pieces), literal=False), last, reply
        ids, ends, offset = [], [], 0
        for index, piece in enumerate(pieces):
            part = self._encode(piece, literal=index % 2 == 1)
            ids += part.ids
            ends += [offset + end for end in part.ends]
            offset += len(piece)
        return Encoding(ids, ends), last, reply

    def _template(self, roles: tuple[str, ...]) -> str:
        if not self.has_chat_template:
            raise InputError("This model has no chat template. Use plain prompts.")
        if roles not in self._templates:
            slots = [{"role": role, "content": _SLOT.format(i)} for i, role in enumerate(roles)]
            try:
                self._templates[roles] = self._tokenizer.apply_chat_template(
                    slots, tokenize=False, add_generation_prompt=True, enable_thinking=False
                )
            except Exception as error:
                raise InputError(f"The chat template refuses this: {first_line(error)}") from error
        return self._templates[roles]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """The text of `new`. Decoded alone, it would lose its first space on some tokenizers."""
        before, whole = self.decode(prompt[-8:]), self.decode([*prompt[-8:], *new])
        return whole[len(before) :] if whole.startswith(before) else self.decode(new)
