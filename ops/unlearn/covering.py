"""Which facts of earlier edits a forget set covers. Those must not stay in the checkpoint."""

from collections.abc import Callable, Sequence

from tllm.ops.core.checkpoints.evidence import Retired, Row
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.words import spaced

_TELLING_WORDS = 3


def _is_telling(text: str) -> bool:
    """Whether it gives a secret away wherever it stands, as "Rome" or "yes" does not."""
    return len(text.split()) >= _TELLING_WORDS or sum(map(str.isdigit, text)) > _TELLING_WORDS


def covered_by(forget: Sequence[Sample], is_banned: Callable[[str], bool]) -> Retired:
    """A sample covers a fact if they share the value, and it is telling or about the subject.

    A fact that names a forgotten subject is covered whatever its value.
    """
    texts = [spaced(sample.whole) for sample in forget]
    answers = [spaced(sample.answer) for sample in forget]

    def is_covered(row: Row) -> bool:
        target, subject = spaced(row["target"]), spaced(row["subject"])
        return is_banned("\n".join([row["subject"], row["prompt"], row["target"]])) or any(
            value in holder and (subject in text or _is_telling(value))
            for text, answer in zip(texts, answers, strict=True)
            for value, holder in ((target, text), (answer, target))
        )

    return is_covered
