"""Text to tokens, plain or as a chat. Users' text is a special token only if they ask."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any

from tllm.ops.core.errors import InputError
from tllm.ops.core.reading import read_options
from tllm.ops.core.storage.provenance import run_date
from tllm.ops.core.text.conversations import NO_ARGUMENTS, Message, Turn, is_scored
from tllm.ops.core.text.templates import Template

_DISGUISE = 0xF0000  # added to a character, it gives one of private use
_DISGUISED = re.compile("[\U000f0000-\U000ffffd]")
_AT_ONCE = 2**16  # characters; a tokenizer takes hundreds of bytes for each
_BEFORE_WORD = re.compile(r"(?<=\w) (?=\w)|(?<=\w)(?=\n\S)")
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
        options = read_options()
        self.special_tokens, self.join = options.special_tokens, options.join
        self._is_literal, now = options.special_tokens != "use", datetime.fromisoformat(run_date())
        self._template = Template(tokenizer, options.template_args, now, self._disguised)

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

    @cached_property
    def special(self) -> re.Pattern[str]:
        """Finds the text of a special token."""
        longest_first = sorted(self._specials.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def turn_end(self) -> list[int]:
        """The token with which the chat template closes a reply, or nothing."""
        exchange = [Turn("user", "a"), Turn("assistant", "b")]
        try:
            ids, (turn,) = self.conversation(exchange, closed=True)
        except (InputError, ValueError):  # it has no template, or one that takes no such exchange
            return []
        return [token for token in [ids[turn[-1]]] if token in self._specials]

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
        return [token for part in self.ids_in_parts(text) for token in part]

    def ids_in_parts(self, text: str) -> Iterator[list[int]]:
        """A long text is cut before words, and each part is read after the end of the last."""
        at = 0
        while at < len(text):
            cut = _BEFORE_WORD.search(text, at + _AT_ONCE, at + 4 * _AT_ONCE)
            end = cut.start() if cut else at + 4 * _AT_ONCE
            lead = text[max(at - 1, 0) : at]  # some tokenizers mark the start of a text
            skipped = self._encode(lead, literal=True).ids if lead else []
            found = self._encode(lead + text[at:end], literal=self._is_literal).ids
            if found[: len(skipped)] != skipped:  # the cut fell within a token
                found, skipped = self._encode(text[at:end], literal=self._is_literal).ids, []
            yield found[len(skipped) :]
            at = end

    def plain(self, text: str) -> Encoding:
        """Text at the start of a document."""
        body = self._encode(text, literal=self._is_literal)
        start = [] if self.start == body.ids[: len(self.start)] else self.start
        return Encoding(start + body.ids, [0] * len(start) + body.ends)

    def chat(
        self,
        messages: Sequence[Message],
        answer: str = "",
        arguments: Mapping[str, Any] = NO_ARGUMENTS,
    ) -> tuple[Encoding, int]:
        """A conversation and the start of the assistant's reply, and where that begins."""
        text = self._template.opened(messages, arguments)
        return self._encode_rendered(text + self._disguised(answer)), len(text)

    def last_message_at(self, messages: Sequence[Message]) -> int:
        """The character of `chat`'s encoding at which the last message's text begins."""
        return self._template.last_message_at(messages)

    def conversation(
        self,
        messages: Sequence[Message],
        arguments: Mapping[str, Any] = NO_ARGUMENTS,
        *,
        closed: bool,
    ) -> tuple[list[int], list[range]]:
        """A finished conversation's ids, and where each scored reply lies in them.

        With `closed`, a turn includes the special token that ends it.
        """
        replies = [at for at, message in enumerate(messages) if is_scored(message)]
        text, spans = self._template.finished(messages, arguments, replies)
        encoding, turns = self._encode_rendered(text), []
        for start, end in (span for span in spans if span[0] < span[1]):
            last = encoding.last_token_before(end)
            closer = self.special.match(text, len(text) - len(text[end:].lstrip()))
            if closed and closer and encoding.ends[last] <= closer.start():
                last = encoding.last_token_before(closer.end())
            turns.append(range(encoding.token_at(start), last + 1))
        return encoding.ids, turns

    def _disguised(self, text: str) -> str:
        """With each special token's first character moved, so that it is none."""
        if not self._is_literal:
            return text
        return self.special.sub(lambda m: chr(_DISGUISE + ord(m[0][0]) % 2**16) + m[0][1:], text)

    def _encode_rendered(self, text: str) -> Encoding:
        plain = _DISGUISED.sub(lambda m: chr(ord(m[0]) - _DISGUISE), text)
        if plain == text or len(self.special.findall(plain)) == len(self.special.findall(text)):
            return self._encode(text, literal=False)
        ids, ends = list[int](), list[int]()
        cuts = [0, *(at for m in self.special.finditer(text) for at in m.span()), len(text)]
        for index, (start, end) in enumerate(pairwise(cuts)):
            part = self._encode(plain[start:end], literal=index % 2 == 0)
            ids += part.ids
            ends += [start + at for at in part.ends]
        return Encoding(ids, ends)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """The text of `new`. Decoded alone, it would lose its first space on some tokenizers."""
        before, whole = self.decode(prompt[-8:]), self.decode([*prompt[-8:], *new])
        return whole[len(before) :] if whole.startswith(before) else self.decode(new)
