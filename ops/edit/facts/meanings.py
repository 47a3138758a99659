"""Whether two prompts ask the same. The rules are made for English, and say no when in doubt."""

import re
from collections.abc import Hashable, Sequence
from functools import cache

from tllm.ops.edit.facts.phrasebook import FUNCTION_WORDS, WORD, phrasebook, stem
from tllm.ops.edit.facts.questions import Questions
from tllm.ops.edit.facts.records import Fact

_TOKEN = re.compile(rf"{WORD.pattern}|[^\w\s.,;:!?'\"()\u2018\u2019\u201c\u201d\uff1f]")
_POLITE = re.compile(
    r"(?i)^(?:(?:hi|hello|hey|so|please|quick question|i was wondering|i'd like to know"
    r"|do you know|(?:can|could) you tell me|tell me)\b\W*)+|\W+(?:thanks|thank you)\W*$"
)
_CONTRACTED = re.compile(r"(?i)\b(what|who|where|when|how|there)['\u2019]s\b")
_FILLERS = frozenset(("actually", "currently", "exactly", "usually", "normally", "now", "per"))
_TELLING = frozenset(("up", "if", "or", "long", "his", "her", "their"))  # of the function words
_OWNED = 3  # questions that must name someone, before "you" is taken for them
_SUPPLY = "offer|provide|available"
_TIME = r"\bwhen\b(?! i\b)|\b(what|which) (time|year|date)\b"
_PRICE = r"costs?|prices?|priced|pricing|fees?|charges?|pay|expensive"
# The answer that a question wants: how it may ask for that, and words that then say no more.
_WANTED = {
    rf"\bhow (much (is|are|for)|expensive)\b|\b(how much|what)\b(?! time).*\b({_PRICE})\b": _PRICE,
    r"\bhow many\b|\bwhat is the number of\b": "number",
    r"\bhow much\b": "",
    r"\bhow long\b|\bwhat is the (length|duration)\b": "long|length|duration|last|take",
    _TIME: "time|year|date",
    r"\bwhere\b|\b(what|which)\b.*\b(location|address)\b": "located|location|address|find",
    r"\bwho(m|se)?\b|\bwhich person\b": "person",
    r"\bwhy\b": "",
    r"\bhow\b": "",
    r"\b(what|which)\b": "",
    r"^must\b|\b(have|need) to\b|\b(required|necessary)\b": "need|required|necessary",
    r"\b(can|could|may)\b|\b(allowed|possible|able) to\b": "allowed|possible|able",
    rf"^(is|are) there\b|^do(es)? .*\b(have|{_SUPPLY})\b|\bavailable\b": _SUPPLY,
}
_IS_QUESTION = re.compile(
    r"(?is).*[?\uff1f](\W+thank(s| you)\W*)?|(what|which|who|where|how)\b[^?.,:]*"
)


@cache
def _equivalents() -> tuple[re.Pattern[str], dict[str, str]]:
    """A pattern for those of several words, and the first of each one's group."""
    groups = phrasebook(held_out=False).equivalents
    first = {word if " " in word else stem(word): group[0] for group in groups for word in group}
    return re.compile(rf"\b({'|'.join(word for word in first if ' ' in word)})\b"), first


def _joined(text: str) -> str:
    """With one word for each phrase, so that an "email address" is no place."""
    phrases, first = _equivalents()
    return phrases.sub(lambda found: first[found[0]], text)


def _content(text: str, spare: str = "") -> frozenset[str]:
    words, first = _TOKEN.findall(text), _equivalents()[1]
    idle = (FUNCTION_WORDS | _FILLERS) - _TELLING
    stems = (stem(word) for word in words if word not in idle and not re.fullmatch(spare, word))
    return frozenset(stem(first.get(word, word)) for word in stems)


def _of_question(text: str, names: Sequence[str], owner: str | None) -> Hashable:
    # A name keeps its spelling and its place among the others: A owns B is not B owns A.
    present = sorted((name for name in names if name in text), key=len, reverse=True)
    marks = r"\d[\w.,:]*\w|\d|(?<=\w )(?!I\b)[A-Z]\b"
    marked = re.compile(
        rf"(?<!\w)({'|'.join([*map(re.escape, present), marks])})(?: (?:plan|tier))?(?!\w)"
    )
    named = tuple(re.sub(r" (plan|tier)$", "", name) for name in marked.findall(text))
    rest = _joined(_POLITE.sub("", _CONTRACTED.sub(r"\1 is", marked.sub("it", text))).lower())
    wanted = next((cue for cue in _WANTED if re.search(cue, rest)), "")
    # A bus from the airport is no bus to it, but a bike from the shop is a bike at the shop.
    origins = re.findall(r"\bfrom (?:the |an? )?(\w+)", text.replace(f"from {owner}", ""))
    is_past = wanted != _TIME and bool(re.search(r"\b(was|were|did)\b(?!.*ed\b)", rest))
    is_mine = bool(re.search(r"\b(is|are) my [\w ]+\W*$", rest))
    content = _content(rest, _WANTED.get(wanted, ""))
    is_implied = content and named == (owner,)  # as in "When do you close?"
    return wanted, () if is_implied else named, content, tuple(origins), is_past, is_mine


def _of_statement(fact: Fact) -> Hashable:
    """Its last word says what kind of target follows, as "in" does after "was born"."""
    rest = _joined(fact.about("it").prompt.lower())
    content = _content(rest)
    return fact.subject, content or rest, rest.split()[-1]


def is_question(fact: Fact) -> bool:
    """Even to a model with no chat template."""
    return bool(fact.chat or _IS_QUESTION.fullmatch(fact.prompt))


def meanings(facts: Sequence[Fact]) -> list[Hashable]:
    """For each fact, a value that is equal for prompts that ask the same after the same history."""
    asked = list(filter(is_question, facts))
    questions = Questions(asked)
    owner = questions.owner if questions.names[questions.owner or ""] >= _OWNED else None
    found = {
        fact: _of_question(fact.prompt, parsed.names, owner)
        for fact, parsed in zip(asked, questions.each, strict=True)
    }
    return [(fact.history, found.get(fact) or _of_statement(fact)) for fact in facts]
