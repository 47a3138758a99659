"""Names of classes and items, which must be spelt in one way each."""

import re
from collections.abc import Iterable

from tllm.ops.core.errors import refuse_all


def refuse_lookalikes(labels: Iterable[tuple[str, str]]) -> None:
    """Each is a label and its place. `Spam` and `spam`, or 1 and 1.0, may or may not be one."""
    spellings: dict[str, dict[str, str]] = {}
    for label, where in labels:
        folded = re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(label.casefold().split()))
        spellings.setdefault(folded, {}).setdefault(label, where)
    refuse_all(
        [
            f"{where}: {label!r} is written {first!r} at {first_where}. Spell them alike if they "
            "are one, or apart if they are two."
            for (first, first_where), *others in (found.items() for found in spellings.values())
            for label, where in others
        ]
    )
