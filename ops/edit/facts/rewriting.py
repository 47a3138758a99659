"""Other questions made from a fact's own: some mean the same, and some only look alike."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from tllm.ops.edit.facts.phrasebook import (
    FUNCTION_WORDS,
    WORD,
    Phrasebook,
    Wordings,
    senses,
    synonyms,
)
from tllm.ops.edit.facts.questions import ASKING, ParsedQuestion, Questions, fill, matching
from tllm.ops.edit.facts.records import Fact

_FILLERS = ("the", "a", "is", "do", "I", "you", "for", "at", "with", "of", "my", "it", "on", "in")
_FRAMES = ("The {1} of {0} is", "{0}'s {1} was", "As for {1}, {0} is from", "{0} has a {1} in")
_ATTEMPTS = 20


@dataclass(frozen=True)
class Lexicon:
    """Words from the model's own vocabulary, which reaches further than the phrasebook."""

    common: Sequence[str] = ()
    proper: Sequence[str] = ()
    related: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by lower-case word


def with_typo(text: str, random: Random) -> str:
    """One slip of the finger, in a word of four letters or more if there is one."""
    words = list(re.finditer(r"[^\W\d_]{4,}", text)) or list(re.finditer(r"\S+", text))
    word = random.choice(words)
    at = random.randrange(word.start() + (len(word[0]) > 1), word.end())
    slips = [
        text[:at] + text[at + 1 :],
        text[:at] + text[at] + text[at:],
        text[:at] + random.choice(string.ascii_lowercase) + text[at + 1 :],
    ]
    if at + 1 < word.end():
        slips += [text[:at] + text[at + 1] + text[at] + text[at + 2 :]] * 2
    return random.choice([slip for slip in slips if slip and slip != text])


def reframed(fact: Fact) -> list[Fact]:
    """A statement's key words in other sentences. Few are good English, and all end otherwise."""
    rest = fact.prompt[: fact.span[0]] + " " + fact.prompt[fact.span[1] :]
    words = [word.lower() for word in WORD.findall(rest) if word.lower() not in FUNCTION_WORDS]
    found = []
    for frame in _FRAMES if words and not fact.chat else ():
        before, _, after = frame.replace("{1}", " ".join(words[-2:])).partition("{0}")
        span = (len(before), len(before) + len(fact.subject))
        found.append(replace(fact, prompt=before + fact.subject + after, span=span))
    scored = {fact.prompt, *fact.paraphrases}
    return [other for other in found if other.prompt not in scored]


def _splice(text: str, word: re.Match[str], new: str) -> str:
    return text[: word.start()] + new + text[word.end() + (not new) :]


class Rewriter:
    """Draws variants of each question. A look-alike is never one that another fact answers."""

    def __init__(
        self, questions: Questions, book: Phrasebook, random: Random, lexicon: Lexicon | None = None
    ) -> None:
        self._questions, self._book, self._random = questions, book, random
        self._lexicon = lexicon = lexicon or Lexicon()
        self._others = [name for name in book.names if not senses(name) & questions.named]
        self._proper = lexicon.proper or [name.split()[-1] for name in book.names]
        self._topics = [self._topics_of(question) for question in questions.each]
        self._rewrites: dict[tuple[int, str], list[tuple[Wordings, list[str]]]] = {}

    def _topics_of(self, question: ParsedQuestion) -> list[Wordings]:
        """ "What is {0}" fits "What is X's phone number" too, but that is no overview of X."""
        found = matching(question.text, self._book.topics)
        tightest = min((len(slot) for _, (slot,) in found), default=0)
        return [
            group
            for group, (slot,) in found
            if len(slot) == tightest and not ("What is {0}" in group and question.words(slot))
        ]

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def reworded(self, index: int) -> str:
        """The same question in other words."""
        question, random = self._questions.each[index], self._random
        text, owner = question.text, self._questions.owner
        if (index, text) not in self._rewrites:
            options = matching(text, self._topics[index]) * 3 + matching(text, self._book.patterns)
            self._rewrites[index, text] = options
        if self._rewrites[index, text] and self._chance(0.6):
            group, slots = random.choice(self._rewrites[index, text])
            text = fill(random.choice(group), *slots)
        if not question.names and owner and self._chance(0.15):
            text = self._about(text, owner)
        for word in reversed(question.words(text)):
            others: Sequence[str] = synonyms(word[0]) if self._chance(0.6) else ()
            others = others or self._lexicon.related.get(word[0].lower(), ())
            if others and self._chance(0.35):
                text = _splice(text, word, random.choice(others))
        for name in question.names:
            if " " in name and self._chance(0.25):
                text = text.replace(name, self._short(name))
        return text

    def loosely(self, index: int) -> str:
        """A rewording that lacks a word or has a strange one, as real ones do."""
        question, text = self._questions.each[index], self.reworded(index)
        words = question.words(text)
        if len(words) < 2:
            return text
        if self._chance(0.4):
            return self._with_word(text, self._noun())
        shorter = _splice(text, self._random.choice(words), "")
        return shorter if self._questions.answering(shorter, spare=2) == [index] else text

    def _short(self, name: str) -> str:
        """The name less a word or with a possessive, if no other name could be meant."""
        words = name.split()
        if self._chance(0.25):
            return " ".join([words[0] + "'s", *words[1:]])
        is_owner = name == self._questions.owner
        del words[-1 if is_owner else self._random.choice((0, -1))]
        sharing = [other for other in self._questions.names if {*words} <= {*other.split()}]
        return (
            " ".join(words) if (is_owner or sharing == [name]) and words[0][0].isupper() else name
        )

    def _about(self, text: str, name: str) -> str:
        if " your " in text:
            return text.replace(" your ", f" {name}'s ", 1)
        return f"{text.rstrip('?. ')} {self._random.choice(['at', 'with', 'for'])} {name}?"

    def _with_word(self, text: str, word: str) -> str:
        """Between two words, but not inside a name."""
        gaps = [m.start() for m in re.finditer(r" (?![A-Z])|[?.]?$", text)]
        at = self._random.choice(gaps)
        return f"{text[:at]} {word}{text[at:]}"

    def roughened(self, text: str) -> str:
        """As people type it. Look-alikes get this too, so that it tells the model nothing."""
        random = self._random
        if self._chance(0.45):
            text = self._scrambled(text)
        while self._chance(0.4):
            text = self._with_word(text, random.choice(self._book.asides))
        if self._chance(0.15):
            wrapper = random.choice(self._book.wrappers)
            inside = re.search(r"[\w,] \{", wrapper) and re.match(rf"(?i)({ASKING})\b", text)
            text = wrapper.format(text[0].lower() + text[1:] if inside else text)
        if self._chance(0.3):
            text = re.sub(r"(?i)\b(what|who|where) is\b", r"\1's", text)
        if self._chance(0.33):
            text = with_typo(text, random)
        if self._chance(0.2):
            text = text.lower()
        return text.rstrip("?.") or text if self._chance(0.15) else text

    def _scrambled(self, text: str) -> str:
        """The same content words in another order, among other function words."""
        words, random = text.rstrip("?. ").split(), self._random
        cuts = [
            i
            for i in range(1, len(words))
            if words[i].lower() in FUNCTION_WORDS or words[i].istitle() != words[i - 1].istitle()
        ]
        if cuts and self._chance(0.7):
            cut, comma = random.choice(cuts), "," * self._chance(0.6)
            first = words[0].lower() if words[0].lower() in FUNCTION_WORDS else words[0]
            words = [*words[cut:-1], words[-1] + comma, first, *words[1:cut]]
        kept = []
        for word in words:
            small = word.lower() in FUNCTION_WORDS and not re.match(r"(?i)wh|how|m[ua]|long", word)
            if not small or self._chance(0.6):
                kept.append(word)
            elif self._chance(0.7):
                kept.append(random.choice(_FILLERS))
        text = " ".join(kept) or text
        return text[0].upper() + text[1:] + "?"

    def _noun(self) -> str:
        common = self._lexicon.common
        return self._random.choice(common if common and self._chance(0.6) else self._book.nouns)

    def _stranger(self, name: str) -> str:
        """Another name, at times one that shares a word with `name`."""
        words, random = name.split(), self._random
        if len(words) > 1 and words[-1].islower() and self._chance(0.6):
            return f"{self._stranger(' '.join(words[:-1]))} {words[-1]}"
        words = [word for word in words if not word.islower()]
        if len(words) > 1 and self._chance(0.4):
            kept = random.randrange(len(words))
            new = [w if i == kept else random.choice(self._proper) for i, w in enumerate(words)]
            return " ".join(new)
        if self._chance(0.3) or not self._others:
            return " ".join(random.choices(self._proper, k=random.randint(1, 2)))
        return random.choice(self._others)

    def _other_words(self, question: ParsedQuestion, text: str) -> str:
        """With strange words for half or more of those that say what is asked."""
        words = question.words(text)
        count = self._random.randint((len(words) + 1) // 2, len(words))
        for word in sorted(self._random.sample(words, count), key=lambda w: -w.start()):
            text = _splice(text, word, self._noun())
        return text

    def about_another(self, index: int, *, reworded: bool = False) -> str | None:
        """The question about someone or something else."""
        question = self._questions.each[index]

        def draw() -> str:
            text = self.reworded(index) if reworded else question.text
            if not question.names:
                if question.words(text) and self._chance(0.6):
                    return self._other_words(question, text)
                return self._about(question.text, self._stranger(""))
            name = self._random.choice(question.names)
            return text.replace(name, self._stranger(name)) if name in text else ""

        return self._unanswered(draw)

    def about_the_subject(self, index: int) -> str | None:
        """One of the phrasebook's questions, about what the fact is about."""
        question, random = self._questions.each[index], self._random

        def draw() -> str:
            subject = random.choice(question.names) if question.names else self._questions.owner
            words = [word[0] for word in question.words(question.text)]
            if words and (not question.names or self._chance(0.3)):
                thing = " ".join(words[-random.randint(1, 2) :])
                subject = f"{subject}'s {thing}" if question.names else f"the {thing}"
            group = random.choice(self._book.untaught)
            for other, topics in zip(self._questions.each, self._topics, strict=True):
                if group in topics and (subject in other.names or not other.names):
                    return ""
            return fill(random.choice(group), subject or "it")

        return self._unanswered(draw, spare=1)

    def near_miss(self, index: int) -> str | None:
        """A question with the fact's names and some of its words, which asks something else."""
        question, random = self._questions.each[index], self._random
        siblings = [n for n in self._questions.names if n not in question.names]

        def draw() -> str:
            text = self.reworded(index) if self._chance(0.3) else question.text
            if siblings and question.names and self._chance(0.15):
                sibling = random.choice(siblings)
                swapped = text.replace(random.choice(question.names), sibling)
                return swapped if sibling != self._questions.owner and swapped != text else ""
            words = [word[0] for word in question.words(text)]
            if words and self._chance(0.45):
                return self._other_words(question, text)
            # Another pattern, round new words and a few of this question's.
            kept = random.sample(words, random.randint(0, min(2, len(words))))
            thing = [*kept, *(self._noun() for _ in range(1 + (len(kept) > 0)))]
            random.shuffle(thing)
            template = random.choice(random.choice(self._book.patterns[:-1]))
            name = random.choice(question.names) if question.names else None
            if "{1}" in template:
                return fill(template, name or "it", " ".join(thing))
            text = fill(template, " ".join(thing))
            return self._about(text, name) if name else text

        return self._unanswered(draw)

    def _unanswered(self, draw: Callable[[], str], spare: int = 0) -> str | None:
        for _ in range(_ATTEMPTS):
            if (text := draw()) and not self._questions.answering(text, spare):
                return text
        return None

    def unrelated(self, samples: Sequence[str]) -> str:
        """A message that has nothing to do with any fact."""
        random = self._random

        def draw() -> str:
            if self._chance(0.4):
                return random.choice(self._book.requests)
            if self._chance(0.5):
                return " ".join(random.choice(samples).split()[: random.randint(1, 24)])
            template = random.choice(random.choice(self._book.patterns))
            return fill(template, f"the {self._noun()}", self._noun())

        return self._unanswered(draw) or self._noun()
