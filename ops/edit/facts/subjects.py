"""Finding whom a prompt is about, when the user does not say. The rules are made for English."""

from tllm.ops.edit.facts.phrasebook import FUNCTION_WORDS, WORD

Span = tuple[int, int]
_INSIDE_NAMES = frozenset(("of", "the", "de", "del", "der", "di", "du", "da", "la", "van", "von"))


def name_runs(text: str, known: frozenset[str] | None = None) -> list[tuple[int, int, int]]:
    """Runs of capitalised words: how many words, and the first and last character.

    With `known`, a sentence's first word starts a name only if it is among those.
    """
    runs: list[tuple[int, int, int]] = []
    for word in WORD.finditer(text):
        spelt, before = word[0], text[: word.start()].rstrip()
        if spelt.lower() in FUNCTION_WORDS or (spelt == spelt.lower() and not spelt[0].isdigit()):
            continue
        between = text[runs[-1][2] : word.start()].split() if runs else []
        # In "CEO of Orrin", the acronym is a role and no part of the name.
        role = bool(between) and text[runs[-1][1] : runs[-1][2]].isupper()
        opens = known is not None and spelt not in known and before[-1:] in ".?!:"
        if runs and set(between) <= _INSIDE_NAMES and not role:
            count, start, _ = runs.pop()
            runs.append((count + 1, start, word.end()))
        elif (
            not spelt[0].isdigit() and not opens
        ):  # a number may continue a name, but not start one
            runs.append((1, *word.span()))
    return runs


def names_in(text: str, known: frozenset[str] | None = None) -> list[str]:
    """Beside a name, an acronym says what is asked and not about whom."""
    names = [text[start:end] for _, start, end in name_runs(text, known)]
    return [name for name in names if not name.isupper()]


def guess_subject(prompt: str) -> Span:
    """The longest run of capitalised words, the later on a tie; with none, the last real word."""
    if runs := name_runs(prompt):
        return max(runs)[1:]
    words = list(WORD.finditer(prompt))
    content = [word for word in words if word[0].lower() not in FUNCTION_WORDS]
    return (content or words)[-1].span() if words else (0, len(prompt))
