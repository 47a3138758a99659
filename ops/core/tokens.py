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
UNSPACED = "\u2e80-\u9fff\uff00-\uffef"  # Chinese and Japanese set no space between words
_NO_SPACE = re.compile(rf"[(\[$/\s{UNSPACED}]\0|\0[,;\s{UNSPACED}]")


def joined(prompt: str, answer: str) -> str:
    """A prompt and its answer as running text."""
    return prompt + ("" if _NO_SPACE.search(f"{prompt[-1]}\0{answer[0]}") else " ") + answer


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two begin with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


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
        self._templates: dict[tuple[tuple[str, ...], bool], str] = {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @cached_property
    def start(self) -> list[int]:
        """What the tokenizer puts before plain text: BOS, or nothing."""
        marked = self._tokenizer("a").input_ids
        return list(marked[: marked.index(self.ids("a")[0])])

    @property
    def end(self) -> list[int]:
        """What closes plain text: EOS, or nothing."""
        end = self._tokenizer.eos_token_id
        return [] if end is None else [end]

    @cached_property
    def _specials(self) -> dict[int, str]:
        added = self._tokenizer.added_tokens_decoder.items()
        return {number: token.content for number, token in added if token.special}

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
        pieces, _ = self._pieces(messages, open_reply=True)
        last, reply = sum(map(len, pieces[:-2])), sum(map(len, pieces))
        return self._encode_pieces([*pieces, answer]), last, reply

    def conversation(
        self, messages: Sequence[Message], *, closed: bool
    ) -> tuple[list[int], list[range]]:
        """A finished conversation's ids, and where each of the assistant's turns lies in them.

        With `closed`, a turn includes the special token that ends it.
        """
        pieces, roles = self._pieces(messages, open_reply=False)
        encoding, turns = self._encode_pieces(pieces), []
        for index, role in zip(range(1, len(pieces), 2), roles, strict=True):
            if role != "assistant":
                continue
            start, end, following = (sum(map(len, pieces[: index + n])) for n in range(3))
            last = encoding.last_token_before(end)
            closers = (
                at
                for at in range(last + 1, len(encoding.ids))
                if encoding.ends[at] <= following and encoding.ids[at] in self._specials
            )
            last = next(closers, last) if closed else last
            turns.append(range(encoding.token_at(start), last + 1))
        return encoding.ids, turns

    def _pieces(
        self, messages: Sequence[Message], *, open_reply: bool
    ) -> tuple[list[str], list[str]]:
        """The template's text and the messages' by turns, and the roles of those messages."""
        roles = tuple(message["role"] for message in messages)
        pieces = _SLOTS.split(self._template(roles, open_reply))
        shown = [messages[int(index)] for index in pieces[1::2]]
        pieces[1::2] = [message["content"] for message in shown]
        return pieces, [message["role"] for message in shown]

    def _encode_pieces(self, pieces: Sequence[str]) -> Encoding:
        if not any(special in text for special in self._specials.values() for text in pieces[1::2]):
            return self._encode("".join(pieces), literal=False)
        ids, ends, offset = [], [], 0
        for index, piece in enumerate(pieces):
            part = self._encode(piece, literal=index % 2 == 1)
            ids += part.ids
            ends += [offset + end for end in part.ends]
            offset += len(piece)
        return Encoding(ids, ends)

    def _template(self, roles: tuple[str, ...], open_reply: bool) -> str:
        if not self.has_chat_template:
            raise InputError("This model has no chat template. Use plain prompts.")
        if (roles, open_reply) not in self._templates:
            slots = [{"role": role, "content": _SLOT.format(i)} for i, role in enumerate(roles)]
            try:
                self._templates[roles, open_reply] = self._tokenizer.apply_chat_template(
                    slots, tokenize=False, add_generation_prompt=open_reply, enable_thinking=False
                )
            except Exception as error:
                raise InputError(f"The chat template refuses this: {first_line(error)}") from error
        return self._templates[roles, open_reply]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """The text of `new`. Decoded alone, it would lose its first space on some tokenizers."""
        before, whole = self.decode(prompt[-8:]), self.decode([*prompt[-8:], *new])
        return whole[len(before) :] if whole.startswith(before) else self.decode(new)
