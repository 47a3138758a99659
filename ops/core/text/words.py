"""Text as words, for comparing it whatever its case, spacing and punctuation. No torch here."""

import regex

# Scripts that set no spaces are compared letter by letter. A vowel sign is part of its word.
_UNSPACED = r"[\u0e00-\u0e7f\u3040-\u9fff]"
_WORD = regex.compile(
    rf"(?V1){_UNSPACED}\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}\u200c\u200d]--{_UNSPACED}]+"
)


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def spaced(text: str) -> str:
    """With a space on both sides of every word, so that `in` finds only whole ones."""
    return f" {' '.join(words(text))} "
