"""Reading a reply: whether it is right, what it answers, and whose values it holds. No torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from tllm.ops.core.text.tokens import UNSPACED
from tllm.ops.edit.facts.phrasebook import FUNCTION_WORDS, WORD, stem
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.facts.subjects import name_runs

SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b[DMS][rt])[.!?](\s|$)|\S[ \t]*\n|[\u3002\uff01\uff1f]"
)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# A price, a percentage, a phone number or an address; or a count with its unit.
_VALUE = re.compile(r"[^\s(]*(?:\w[@.]\w|\d[-:%]|[$\u00a3\u20ac]\d|\d{4})\S*|\d+ [^\W\d]+")
_SHORT_TARGET = 4  # words


@dataclass(frozen=True)
class JudgedReply:
    """What greedy decoding gave."""

    text: str
    ended: bool  # whether the model ended its turn
    first_token: int


@lru_cache(2**14)
def _whole(value: str) -> re.Pattern[str]:
    """The value as whole words: `a@b.example` is not in `a@b.example.com`, nor $29 in $29.50."""
    before = r"(?<!\w)(?<!\w[.,:@-])" * bool(re.match(rf"(?![{UNSPACED}])\w", value))
    after = r"(?!\w|[.:@/-]\w|,\d)" * bool(re.match(rf"(?![{UNSPACED}])\w", value[-1]))
    return re.compile(before + r"\s+".join(map(re.escape, value.split())) + after)


def _value(target: str) -> str:
    return target.rstrip(".!\u3002 ") or target


def is_right(reply: JudgedReply, target: str, prompt: str, *, chat: bool) -> bool:
    """A chat reply gives the target once, ends, and has no number of its own.

    Plain text has no end to reach. It starts with the target, and does not say it again at once.
    """
    value = _whole(_value(target))
    if not chat:
        found = value.match(reply.text.lstrip())
        return found is not None and not value.match(
            reply.text.lstrip()[found.end() :].lstrip(" ,")
        )
    invented = set(_NUMBER.findall(reply.text)) - set(_NUMBER.findall(f"{target} {prompt}"))
    return reply.ended and len(value.findall(reply.text)) == 1 and not invented


def is_surely_right(text: str, target: str) -> bool:
    """Whether plain text that begins so is right, however it goes on."""
    value, text = _value(target), text.lstrip().rstrip("\ufffd")  # a character still in pieces
    rest = text[len(value) :]
    following = rest.lstrip(" ,")[:1]
    if not text.startswith(value) or following in ("", value[0]) or rest in tuple(".:@/-"):
        return False
    return _whole(value).match(text) is not None


def answer_in(text: str, prompt: str, *, chat: bool) -> str:
    """The first sentence's first name or number that the prompt lacks; else its first new word.

    So "It is in Toronto." and "The tower is located in Toronto, Canada." answer alike.
    """
    end = SENTENCE_END.search(text)
    sentence, asked = text[: end.end()] if end else text, set(map(stem, WORD.findall(prompt)))
    lead = "" if chat else "and "  # so that plain text's first word does not open a sentence
    runs = name_runs(lead + sentence, frozenset())
    new = [
        word
        for word in WORD.finditer(lead + sentence)
        if stem(word[0]) not in asked and word[0].lower().partition("'")[0] not in FUNCTION_WORDS
    ]
    marked = [w for w in new if w[0][0].isdigit() or any(a <= w.start() < b for _, a, b in runs)]
    return (marked or new)[0][0].casefold() if new else sentence.strip().casefold()


def telltales(fact: Fact) -> set[str]:
    """What gives the fact's target away in another reply: itself, its names and its numbers."""
    target = _value(fact.target)
    found = {target} if stem(target) not in ("yes", "no") else set()
    found |= {match[0].rstrip(".,;:!?)") for match in _VALUE.finditer(target)}
    if len(target.split()) > _SHORT_TARGET or "," in target:
        found |= {target[start:end] for _, start, end in name_runs(target, frozenset())}
    return {value for value in found if value not in fact.prompt}


def mentions(text: str, target: str) -> bool:
    return bool(_whole(_value(target)).search(text))


def present(values: Iterable[str], text: str) -> list[str]:
    return sorted(
        value for value in values if value.split()[0] in text and _whole(value).search(text)
    )
