"""What a step sets out to teach or to forget, and which older rows that overrules. No torch."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tllm.ops.core.checkpoints.evidence import Retired
from tllm.ops.core.text.conversations import is_scored
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.words import spaced, words

_RUN, _PHRASE = 8, 5  # words
_MOST = 0.5  # of a row's runs
_OPENING = 3  # words; a shorter prompt turns up in running text by chance
_SENTENCE = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)\s+|\n")


@dataclass(frozen=True)
class Lessons:
    """A step's new data. Private data is never here: what it contradicts would give it away."""

    taught: Sequence[Sample] = ()
    forgotten: Sequence[Sample] = ()
    covers: Retired | None = None  # the stored facts that `forgotten` takes away
    is_banned: Callable[[str], bool] = lambda _: False  # whether a text names a forgotten subject

    def __bool__(self) -> bool:
        return bool(self.taught or self.forgotten)

    def exchanges(self) -> Iterator[tuple[str, str]]:
        """Each question that is taught a reply, and that reply."""
        return (pair for sample in self.taught for pair in _exchanges(sample))

    def answers(self, prompts: Iterable[str]) -> dict[str, list[str]]:
        """By `spaced` prompt: the replies to it, and how sentences that hold it go on."""
        found: dict[str, list[str]] = {spaced(prompt): [] for prompt in prompts}
        by_opening = defaultdict(list)
        for prompt in found:
            if len(own := prompt.split()) >= _OPENING:
                by_opening[tuple(own[:_OPENING])].append(own)
        for question, reply in self.exchanges():
            found.get(spaced(question), []).append(reply)
        for sample in self.taught:
            for said in map(words, _SENTENCE.split(sample.answer)):
                for at in range(len(said)):
                    for own in by_opening.get(tuple(said[at : at + _OPENING]), ()):
                        if said[at : at + len(own)] == own and (rest := said[at + len(own) :]):
                            found[spaced(" ".join(own))].append(" ".join(rest))
        return found


def _exchanges(sample: Sample) -> Iterator[tuple[str, str]]:
    for asked, reply in zip(sample.messages, sample.messages[1:], strict=False):
        if asked["role"] == "user" and is_scored(reply):
            yield asked["content"], reply["content"]


def _runs(sample: Sample) -> set[int]:
    """Hashes of its runs of words. A short reply counts with the end of its question."""
    found = words(sample.answer)
    if sample.messages and len(found) < _RUN:
        found = (words(sample.question) + found)[-2 * _RUN :]
        return {hash(tuple(found))}
    return {hash(tuple(found[at : at + _RUN])) for at in range(max(len(found) - _RUN, 0) + 1)}


def repeated_in(rows: Sequence[Sample], others: Iterable[Sample]) -> list[int]:
    """The rows that `others` mostly repeat. Only the rows' own runs are held in memory."""
    runs = list(map(_runs, rows))
    wanted = set().union(*runs)
    shared = {run for other in others for run in _runs(other) & wanted}
    return [at for at, own in enumerate(runs) if len(own & shared) >= _MOST * len(own)]


def quoting(rows: Iterable[Sample], others: Collection[Sample]) -> list[int]:
    """The rows that hold most of one of `others`, or that are mostly in them."""
    owners, sizes = defaultdict(list), []
    for number, runs in enumerate(map(_runs, others)):
        sizes.append(len(runs))
        for run in runs:
            owners[run].append(number)

    def quotes(runs: set[int]) -> bool:
        counts = Counter(number for run in runs for number in owners.get(run, ()))
        return any(count >= _MOST * min(sizes[n], len(runs)) for n, count in counts.items())

    return [at for at, row in enumerate(rows) if quotes(_runs(row))] if others else []


def touching(texts: Iterable[str], rows: Sequence[Sample]) -> list[int]:
    """The texts that share even a few words in a row with the rows' replies."""

    def runs(text: str) -> set[tuple[str, ...]]:
        found = words(text)
        return {tuple(found[at : at + _PHRASE]) for at in range(len(found) - _PHRASE + 1)}

    wanted = set[tuple[str, ...]]().union(*(runs(row.answer) for row in rows))
    return [at for at, text in enumerate(texts) if wanted & runs(text)] if wanted else []


def overruled(rows: Sequence[Sample], lessons: Lessons) -> list[int]:
    """The rows that are now to be forgotten, or whose question is only taught other replies."""
    replies = defaultdict(list)
    for question, reply in lessons.exchanges():
        replies[spaced(question)].append(reply)

    def is_replaced(row: Sample) -> bool:
        new = replies.get(spaced(row.question), ()) if len(row.messages) > 1 else ()
        old = spaced(row.answer) if new else ""
        return bool(new) and not any(text in old or old in text for text in map(spaced, new))

    replaced = (at for at, row in enumerate(rows) if replies and is_replaced(row))
    banned = (at for at, row in enumerate(rows) if lessons.is_banned(row.whole))
    return sorted({*quoting(rows, lessons.forgotten), *replaced, *banned})
