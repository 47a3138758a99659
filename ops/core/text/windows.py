"""Ordinary text as token windows, for perplexity, statistics and prefixes. No torch here."""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import TypeVar

from tllm.ops.core.errors import InputError
from tllm.ops.core.text.tokens import Encoder

HELD_OUT_WINDOWS = 32
EVALUATED_WINDOWS = HELD_OUT_WINDOWS * 4 // 3
_WINDOW = 256

T = TypeVar("T")
Windows = list[list[int]]


def windows(documents: Sequence[str], encoder: Encoder, context: int) -> Iterator[list[int]]:
    """Distinct pieces of the documents in a fixed random order, tokenised only as they are used."""
    pieces = [m[0] for text in documents for m in re.finditer(r"(?s).{1,1000}\S{0,200}", text)]
    pieces = list(dict.fromkeys(filter(None, map(str.strip, pieces))))
    random.Random(0).shuffle(pieces)
    size = min(_WINDOW, context) - len(encoder.start)
    for piece in pieces:
        ids = encoder.ids(piece)
        # A scrap left at the end of a piece would be mostly first tokens, which are unlike others.
        for start in range(0, max(len(ids) - size // 2, 1), size):
            if len(ids) > 1:
                yield encoder.start + ids[start : start + size]


def evaluation_windows(documents: Sequence[str], encoder: Encoder, context: int) -> Windows:
    found = list(islice(windows(documents, encoder, context), EVALUATED_WINDOWS))
    if len(found) < 2:
        raise InputError("--eval-text is too short. Give at least a few hundred words.")
    return found


def reported(held_out: Sequence[T]) -> list[T]:
    """Three windows in four. The rest, `held_out[1::4]`, may guide the work."""
    return [window for index, window in enumerate(held_out) if index % 4 != 1]


def prefixes(source: Windows, lengths: Sequence[int], encoder: Encoder) -> list[str]:
    """Unrelated text of the given token counts, each closed as a sentence."""
    found, supply = [], cycle(source)
    for length in lengths:
        ids: list[int] = []
        while len(ids) < length:
            ids += next(supply)[len(encoder.start) :]
        found.append(" ".join(encoder.decode(ids[:length]).split()).rstrip(".,;:") + ". ")
    return found
