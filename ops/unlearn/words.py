"""Comparing texts word by word."""

from collections.abc import Sequence
from functools import lru_cache

from tllm.ops.core.text.words import words


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    import snowballstemmer  # it loads thirty languages, which --help must not wait for

    return str(snowballstemmer.stemmer("porter").stemWord(word))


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
