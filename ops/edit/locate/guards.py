"""Which earlier facts a change could disturb, so that a small one need not read them all."""

from collections.abc import Sequence
from random import Random

from tllm.ops.edit.facts.records import Fact

_GUARDS = (50, 10)  # for any change, and more for each fact in it


def _likeness(fact: Fact) -> tuple[str, ...]:
    """What makes keys alike, at the subject or at the end of the prompt. Most telling first."""
    last_words = fact.prompt.casefold().split()
    subject = fact.subject.casefold()
    return subject, subject.rpartition(" ")[2], fact.about("").prompt, last_words[-1]


def most_at_risk(earlier: Sequence[Fact], changing: Sequence[Fact]) -> list[Fact]:
    """In their own order."""
    traits = [set(values) for values in zip(*map(_likeness, changing), strict=True)]

    def shared(fact: Fact) -> list[bool]:
        return [own in values for own, values in zip(_likeness(fact), traits, strict=True)]

    ranked = sorted(Random(0).sample(earlier, len(earlier)), key=shared, reverse=True)
    chosen = set(ranked[: _GUARDS[0] + _GUARDS[1] * len(changing)])
    return [fact for fact in earlier if fact in chosen]
