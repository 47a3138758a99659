"""A fact's question taken apart: whom it names, what it asks, and which patterns it follows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from tllm.ops.edit.facts.phrasebook import FUNCTION_WORDS, WORD, Wordings, senses
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.facts.subjects import names_in

ASKING = "what|which|who|where|when|how|why|is|are|does|do|can|could|may|am|will|must|would|has"
# What kind of answer a question wants. "What" and "how" alone could want any.
_KINDS = {
    "price": r"how (much (is|are|does|do|will|would)|expensive)\b|\b(cost|price|fee)s?\b",
    "amount": r"how (many|much|big)\b",
    "length": r"how long\b",
    "person": r"\bwho(m|se)?\b",
    "place": r"\bwhere\b",
    "time": r"^when\b|what time\b",
    "reason": r"\bwhy\b",
    "yes or no": r"^(is|are|does|do|can|may|am|will|must|has)\b",
}


def kind_of(text: str) -> str | None:
    return next((kind for kind, cue in _KINDS.items() if re.search(cue, text.lower())), None)


@dataclass(frozen=True)
class ParsedQuestion:
    """A prompt, and the names in it."""

    text: str
    names: tuple[str, ...]

    @cached_property
    def topic(self) -> frozenset[str]:
        """What it asks about those names."""
        return senses(self.text) - senses(" ".join(self.names))

    @cached_property
    def _unasked(self) -> frozenset[str]:
        return FUNCTION_WORDS | {w.lower() for name in self.names for w in WORD.findall(name)}

    def words(self, text: str) -> list[re.Match[str]]:
        """The words of `text`, a wording of this question, that say what is asked."""
        return [word for word in WORD.finditer(text) if word[0].lower() not in self._unasked]


class Questions:
    """All the facts' questions, which decide together what counts as another question."""

    def __init__(self, facts: Sequence[Fact]) -> None:
        inside = (name for fact in facts for name in names_in(fact.prompt, frozenset()))
        known = frozenset(word for name in inside for word in name.split())
        self.each = _with_kind_words([_parse(fact, known) for fact in facts])
        self.names = Counter(name for question in self.each for name in question.names)
        self.named = senses(" ".join(self.names))
        name, count = next(iter(self.names.most_common(1)), ("", 0))
        common = count > 1 or len(self.names) == 1
        # Questions that name nobody are about whom most of the others name.
        self.owner = name if common and 5 * count >= self.names.total() else None
        self._taught = [(q, senses(q.text), kind_of(q.text)) for q in self.each]

    def answering(self, text: str, spare: int = 0) -> list[int]:
        """The facts that `text` could be asking for, given `spare` words that they do not have."""
        found, kind = senses(text), kind_of(text)
        named, owner = found & self.named, senses(self.owner or "")
        matches = []
        for index, (question, taught, own_kind) in enumerate(self._taught):
            asked = found - named | found & question.topic
            if len(asked - taught) > spare or named - taught - owner:
                continue
            if kind and own_kind and kind != own_kind and kind != "yes or no":
                continue
            shared = len(asked & question.topic)
            if (2 * shared >= len(question.topic) > 0) or not (asked or question.topic):
                matches.append(index)
        return matches


def _parse(fact: Fact, known: frozenset[str]) -> ParsedQuestion:
    names = names_in(fact.prompt, known | {*fact.subject.split()} if fact.span[0] == 0 else known)
    if not fact.guessed and not any(fact.subject in name for name in names):
        names = [fact.subject, *(name for name in names if name not in fact.subject)]
    return ParsedQuestion(fact.prompt, tuple(dict.fromkeys(names)))


def _with_kind_words(questions: Sequence[ParsedQuestion]) -> list[ParsedQuestion]:
    """In "the Pro plan", "plan" is part of the name if it follows names in several questions."""

    def following(question: ParsedQuestion, name: str) -> str:
        found = re.search(rf"\b(?:the|an?) {re.escape(name)} ([a-z]+)\b", question.text)
        return found[1] if found and found[1] not in FUNCTION_WORDS else ""

    after = [{name: following(q, name) for name in q.names} for q in questions]
    uses = Counter(word for words in after for word in words.values())
    return [
        ParsedQuestion(
            q.text, tuple(f"{n} {w}" if w and uses[w] > 1 else n for n, w in words.items())
        )
        for q, words in zip(questions, after, strict=True)
    ]


@cache
def _pattern(template: str) -> re.Pattern[str]:
    slots = re.sub(r"\\\{(\d)\\\}", r"(?P<slot\1>.+)", re.escape(template))
    return re.compile(slots, re.IGNORECASE)


def matching(text: str, groups: Sequence[Wordings]) -> list[tuple[Wordings, list[str]]]:
    """The groups that have a wording like `text`, each with what fills its slots."""
    plain = re.sub(r"(?i)\b(what|who|where)'s", r"\1 is", text.replace("\u2019", "'")).rstrip("?. ")
    found = []
    for group in groups:
        matches = [m for template in group if (m := _pattern(template).fullmatch(plain))]
        if matches:
            closest = min(matches, key=lambda match: len("".join(match.groups())))
            found.append((group, [value for _, value in sorted(closest.groupdict().items())]))
    return found


def fill(template: str, *slots: str) -> str:
    text = template.format(*slots).rstrip("?")
    asks = re.search(rf"(?i)(^|[,.] )({ASKING})\b", text)
    return text[:1].upper() + text[1:] + ("?" if asks else ".")


def bound_to_history(facts: Sequence[Fact], questions: Questions) -> set[int]:
    """Facts that hold only after their own history: it tells them apart, or names their subject."""
    uses = Counter(fact.key[1] for fact in facts)
    return {
        index
        for index, (fact, question) in enumerate(zip(facts, questions.each, strict=True))
        if fact.history
        and (uses[fact.key[1]] > 1 or (fact.history[-1][0] != "system" and not question.names))
    }
