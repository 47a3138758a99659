"""Names of classes and items, which must be spelt in one way each."""

import re
from collections.abc import Iterable
from functools import lru_cache
from unicodedata import normalize

from tllm.ops.core.errors import refuse_all


@lru_cache(maxsize=2**12)
def _folded(label: str) -> str:
    words = normalize("NFKC", label).casefold().removesuffix(".").split()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(words))


def refuse_lookalikes(labels: Iterable[tuple[str, str]]) -> None:
    """Each is a label and its place. `Spam` and `spam`, or 1 and 1.0, may or may not be one."""
    spellings: dict[str, dict[str, str]] = {}
    for label, where in labels:
        spellings.setdefault(_folded(label), {}).setdefault(label, where)
    refuse_all(
        [
            f"{where}: {label!r} is written {first!r} at {first_where}. Spell them alike if they "
            "are one, or apart if they are two."
            for (first, first_where), *others in (found.items() for found in spellings.values())
            for label, where in others
        ]
    )
