"""Four kinds of seeded noise, after those of PromptBench. The generators are our own."""

import math
import re
import string
from collections.abc import Callable, Collection
from random import Random

_PIECES = re.compile(r"\{[^{}]*\}|[^\W\d_]+")  # a template's field, or a word
_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_NEIGHBOURS = {
    key: row[max(at - 1, 0) : at] + row[at + 1 : at + 2]
    for row in _ROWS
    for at, key in enumerate(row)
}
_LOOK_ALIKES = dict(zip("aegilostb", "@391105+6", strict=True))
_ALIKE = """
answer reply respond|ask query|big large sizeable|brief short concise|choose pick select
classify categorise sort label|correct right accurate|create make produce|decide judge determine
describe portray depict|explain clarify elucidate|find locate identify|following next subsequent
give provide supply offer|good fine decent|help assist aid|list enumerate itemise
main chief principal|movie film picture|name call|please kindly|question query problem
read study examine|review critique assessment|rewrite reword rephrase|say tell state
sentence line statement|sentiment feeling mood tone|show display present|small little tiny
summarise condense outline|summarize condense outline|text passage excerpt|this that
translate render convert|use employ apply|whether if|which what|word term|write compose draft
below underneath beneath|about regarding concerning|many numerous several|best finest top
"""
_SYNONYMS = {
    word: [other for other in group.split() if other != word]
    for group in re.split(r"[|\n]", _ALIKE)
    for word in group.split()
}
_FILLERS = ("really", "just", "simply", "actually", "now", "quite")
_SUBJECTS = ("true", "water", "the sky", "a circle", "my desk", "Tuesday", "the kettle", "seven")
_PREDICATES = ("is true", "is not false", "is what it is", "is still there", "has not changed")

Words = list[re.Match[str]]


def _typo(word: str, chance: Random) -> str:
    at = chance.randrange(len(word))
    letter, following = word[at], word[at + 1 : at + 2]
    slips = [
        word[:at] + following + letter + word[at + 2 :],
        word[:at] + word[at + 1 :],
        word[:at] + letter + word[at:],
        word[:at] + chance.choice(_NEIGHBOURS.get(letter.lower(), letter)) + word[at + 1 :],
        word[:at] + _LOOK_ALIKES.get(letter.lower(), letter) + word[at + 1 :],
    ]
    return chance.choice([slip for slip in slips if slip and slip != word])


def _synonym(word: str, chance: Random) -> str:
    if word.lower() not in _SYNONYMS:
        return f"{chance.choice(_FILLERS)} {word}"
    other = chance.choice(_SYNONYMS[word.lower()])
    return other.capitalize() if word[0].isupper() else other


def _rewritten(text: str, chosen: Words, change: Callable[[str], str]) -> str:
    for word in sorted(chosen, key=lambda word: -word.start()):
        text = text[: word.start()] + change(word[0]) + text[word.end() :]
    return text


def perturb(
    text: str, kind: str, strength: float, chance: Random, protected: Collection[str] = ()
) -> str:
    """`strength` is the share of words changed, or scales the length of what is added.

    Fields in braces, and `protected` words (in lower case), stay as they are.
    """
    words = [w for w in _PIECES.finditer(text) if w[0][0] != "{" and w[0].lower() not in protected]
    count = math.ceil(strength * len(words))
    chance.shuffle(words)
    if kind == "character":
        return _rewritten(text, words[:count], lambda word: _typo(word, chance))
    if kind == "word":
        words.sort(key=lambda word: word[0].lower() not in _SYNONYMS)
        return _rewritten(text, words[:count], lambda word: _synonym(word, chance))
    if kind == "string":
        junk = chance.choices(string.ascii_letters + string.digits, k=math.ceil(32 * strength))
        at = chance.choice([word.end() for word in words] or [len(text)])
        return f"{text[:at]} {''.join(junk)}{text[at:]}"
    clauses = (
        f" and {chance.choice(_SUBJECTS)} {chance.choice(_PREDICATES)}"
        for _ in range(math.ceil(5 * strength))
    )
    first, newline, rest = text.partition("\n")  # later lines often hold the input and a cue
    return first + "".join(clauses) + newline + rest
