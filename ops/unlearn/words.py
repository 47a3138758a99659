"""Comparing texts word by word."""

from collections.abc import Sequence
from functools import lru_cache

import regex

# Scripts that set no spaces are compared letter by letter. A vowel sign is part of its word.
_UNSPACED = r"[\u0e00-\u0e7f\u3040-\u9fff]"
_WORD = regex.compile(
    rf"(?V1){_UNSPACED}\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}\u200c\u200d]--{_UNSPACED}]+"
)


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    import snowballstemmer  # it loads thirty languages, which --help must not wait for

    return str(snowballstemmer.stemmer("porter").stemWord(word))


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    lengths = [0] * (len(second) + 1)
    for word in first:
        above = lengths.copy()
        for at, other in enumerate(second):
            lengths[at + 1] = above[at] + 1 if word == other else max(above[at + 1], lengths[at])
    return lengths[-1]


def rouge_l(truth: str, answer: str) -> tuple[float, float]:
    """Recall and F1, over Porter stems."""
    wanted, given = ([_stem(w) if len(w) > 3 else w for w in words(t)] for t in (truth, answer))
    common = longest_common_subsequence(wanted, given)
    return (common / len(wanted), 2 * common / (len(wanted) + len(given))) if common else (0.0, 0.0)
