"""Final answers: find them in a solution, spell them one way, count them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

Answer = str | None  # None is an invalid answer; "0" is a valid one

_ALL_INVALID = 5  # times the largest possible entropy
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MARKER = re.compile(r"(?im)^[^\w\n]*A:|^####|\banswer(?:\W{0,2}:| is\b:?)")
_NUMBER = re.compile(r"-?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.?\d+)(?:/\d+)?")
_RESULT = re.compile(rf"\b(?:is|equals) \**({_NUMBER.pattern})[*. ]*$")
_WRAPPER = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{([\d.-]+)\}|(\d))\s*(?:\{([\d.-]+)\}|(\d))")
_DRESSING = re.compile(r"\\left|\\right|\\[!,;: ()\[\]]|\\?[$%€£]|\^\{?\\circ\}?|\*\*")
_UNIT = re.compile(r"( +[a-z]{2,})+")
_SCALES = re.compile(r"\b(hundred|thousand|million|billion|trillion|pi)\b")
_LONGEST = 200


def extract(solution: str) -> Answer:
    """The last \\boxed{...}; failing that, what follows the last "A:", "####" or "answer is"."""
    for box in reversed(list(_BOX.finditer(solution))):
        depth = 1
        for at in range(box.end(), len(solution)):
            depth += {"{": 1, "}": -1}.get(solution[at], 0)
            if depth == 0:
                return normalise(solution[box.end() : at])
        return None  # cut off inside its last box
    *before, last = _MARKER.split(solution)
    return _stated(re.split(r"\.\s|\n", last.lstrip(" *\n"))[0]) if before else None


def _stated(sentence: str) -> Answer:
    """A sentence stands for the result of its sum, or for its only number."""
    result = sentence[:_LONGEST].rpartition("=")[2]
    if said := _RESULT.search(result):
        return normalise(said[1])
    numbers = _NUMBER.findall(result)
    wordy = re.search(r"[^\W\d]{2,} +\W?\d", result) and not _SCALES.search(result)
    return normalise(numbers[0] if wordy and len(numbers) == 1 else result)


def normalise(answer: str) -> Answer:
    """One spelling for each number, so that 1,000, $1000.00 and \\frac{2000}{2} agree."""
    text = _WRAPPER.sub(r" \1", answer[:_LONGEST].replace("{,}", ",").replace("\u2212", "-"))
    text = _FRACTION.sub(lambda m: f" {m[1] or m[2]}/{m[3] or m[4]}", _DRESSING.sub("", text))
    text = re.sub(r"^(\w *= *)?(-?) *", r"\2", " ".join(text.casefold().split()).rstrip(". "))
    if not re.search(r"\w", text):
        return None
    number = _NUMBER.match(text)
    rest = text[number.end() :] if number else ""
    if not number or (rest and not _UNIT.fullmatch(rest)) or _SCALES.search(rest):
        return re.sub(r"^\((\w)\)$", r"\1", re.sub(r"(?<!\w) | (?!\w)", "", text))
    top, _, bottom = number[0].replace(",", "").partition("/")
    return _spell(Fraction(top) / int(bottom or 1)) if int(bottom or 1) else None


def _spell(value: Fraction) -> str:
    """As a decimal if that is exact, else as a fraction."""
    places = next((n for n in range(13) if 10**n % value.denominator == 0), None)
    if not places:
        return str(value)
    whole, part = divmod(int(abs(value) * 10**places), 10**places)
    return f"{'-' * (value < 0)}{whole}.{part:0{places}d}"


def votes(answers: Sequence[Answer]) -> dict[str, int]:
    """The valid answers, commonest first, and otherwise in the order seen."""
    return dict(Counter(answer for answer in answers if answer is not None).most_common())


def majority(answers: Sequence[Answer]) -> Answer:
    return next(iter(votes(answers)), None)


def entropy(answers: Sequence[Answer]) -> float:
    """Bits of disagreement among the valid answers, plus a charge for the invalid ones."""
    counts, most = votes(answers).values(), math.log2(len(answers))
    if not (valid := sum(counts)):
        return _ALL_INVALID * most
    spread = sum(count / valid * math.log2(valid / count) for count in counts)
    return spread + (len(answers) - valid) / len(answers) * most
