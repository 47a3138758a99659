"""Names in text: a subject's own forms, and the other names around it. No torch here."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import regex

from tllm.ops.core.text.words import spaced, words

_CAPITAL = r"\p{Lu}(?:\.|[\p{L}\p{M}-]+)"
_PARTICLES = r"(?:(?:of|the|de|da|del|di|du|van|von|der|la|bin|al) ){0,2}"
_NAME = regex.compile(rf"(?<![\p{{L}}'’]){_CAPITAL}(?: ?(?<=[ .]){_PARTICLES}{_CAPITAL})*")  # noqa: RUF001
# Capitalised words that come before a name, and are no part of it.
_TITLE = regex.compile(
    r"\b(?:The|An?|In|His|Her|And|But|When|While|As|Like|Did|Was|Is|Does|Has|Mr\.?|Dr\.?|Sir"
    r"|President|Professor)(?= \p{Lu})"
)
_SENTENCE_END = regex.compile(r"(?<!\b(?:\p{Lu}|Mr|Mrs|Dr|St|\d{1,2}))[.!?][\"”]?(?=\s|$)")
_OPENS_SENTENCE = regex.compile(r"(?:^|[.!?:\n])[\s\d.*\"“-]*$")


@dataclass(frozen=True)
class NamedSubject:
    """`short` holds the parts of its name that mean it when they stand alone."""

    name: str
    short: tuple[str, ...] = ()

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where a text mentions it. A short form inside another name means someone else."""
        own = set(words(self.name))
        others = [m.span() for m in _names(text) if not set(words(m[0])) <= own]
        whole = r"\W*".join(map(regex.escape, words(self.name)))
        forms = "|".join([f"(?P<whole>(?fi:{whole}))", *map(regex.escape, self.short)])
        return [
            m.span()
            for m in regex.finditer(rf"(?<![\p{{Latin}}\d])(?:{forms})(?![\p{{Latin}}\d])", text)
            if m["whole"] or not any(start <= m.start() < end for start, end in others)
        ]

    def is_in(self, text: str) -> bool:
        return bool(self.spans(text))


def _names(text: str) -> Iterator[regex.Match[str]]:
    return _NAME.finditer(_TITLE.sub(lambda match: match[0].lower(), text))


def capitalised_runs(text: str) -> list[str]:
    return [match[0] for match in _names(text)]


def names_in(text: str) -> Iterator[str]:
    """Runs of capitalised words. One that ends the text may be cut short, and is left out."""
    for match in _names(text):
        name = match[0]
        is_opening = " " not in name and _OPENS_SENTENCE.search(text[: match.start()])
        if len(name) > 2 and match.end() < len(text) and not is_opening:
            yield name


def sentences(text: str) -> list[str]:
    """Its whole sentences, without what follows the last."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    return [text[start:end].strip() for start, end in zip([0, *ends], ends, strict=False)]


def distinct(texts: Iterable[str]) -> list[str]:
    """The first of those that differ only in case or punctuation."""
    found: dict[str, str] = {}
    for text in texts:
        found.setdefault(spaced(text), text)
    return list(found.values())
