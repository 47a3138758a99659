"""From samples to the tokens that are scored. No torch here."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, overload

from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.progress import progress, warn
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.tokens import Encoder, joined

PREVIEWED, _PREVIEW_TOKENS = 3, 400  # rows of each set, and tokens of each row
_NO_SAMPLE = Sample("")
_MANY_SAMPLES = 20_000
_ENOUGH_PROBLEMS = 1000
_SPECIAL_REMEDY = (
    "Give --special-tokens use if it is meant as that token, or --special-tokens spell if as text."
)


@dataclass(frozen=True)
class Example:
    """Tokens, and the indices of those that the model is scored on predicting."""

    tokens: list[int]
    scored: list[int]
    sample: Sample = _NO_SAMPLE

    @property
    def labels(self) -> list[int]:
        return [self.tokens[index] for index in self.scored]

    def last_turn(self) -> "Example":
        """Scored on the last reply alone."""
        start = max(set(self.scored) - {at + 1 for at in self.scored})
        return replace(self, scored=[at for at in self.scored if at >= start])


def running_text(tokens: Sequence[int]) -> Example:
    return Example(list(tokens), list(range(1, len(tokens))))


class Examples(Sequence[Example]):
    """Packed at four bytes a token, where lists would take about forty."""

    def __init__(self) -> None:
        self._tokens, self._spans = array("I"), array("I")
        self._token_ends, self._span_ends = array("Q", [0]), array("Q", [0])
        self._samples: list[Sample] = []

    def add(self, tokens: Iterable[int], scored: Iterable[range], sample: Sample) -> None:
        self._tokens.extend(tokens)
        self._spans.extend(edge for span in scored for edge in (span.start, span.stop))
        self._token_ends.append(len(self._tokens))
        self._span_ends.append(len(self._spans))
        self._samples.append(sample)

    def __len__(self) -> int:
        return len(self._samples)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[index]
        edges = self._spans[self._span_ends[at] : self._span_ends[at + 1]]
        scored = [i for span in map(range, edges[::2], edges[1::2]) for i in span]
        tokens = self._tokens[self._token_ends[at] : self._token_ends[at + 1]]
        return Example(tokens.tolist(), scored, self._samples[at])

    @property
    def scored_tokens(self) -> int:
        return sum(self._spans[1::2]) - sum(self._spans[::2])


def examples_digest(examples: Iterable[Example]) -> str:
    """By which --resume tells one run's data from another's."""
    found = hashlib.sha256()
    for example in examples:
        found.update(array("q", [*example.tokens, -1, *example.scored, -1]))
    return found.hexdigest()


class Preview:
    """For --dry-run: the first rows of each set as the model sees them, scored tokens in ⟦ ⟧."""

    def __init__(self) -> None:
        self.rows: list[dict[str, str]] = []
        self._sources: list[str] = []

    def add(self, encoder: Encoder, examples: Sequence[Example]) -> None:
        for example in examples[:PREVIEWED]:
            where = example.sample.where
            source = where.rpartition(":")[0]
            if len(self.rows) < 4 * PREVIEWED and self._sources.count(source) < PREVIEWED:
                self._sources.append(source)
                self.rows.append({"where": where, "seen": _marked(encoder, example)})


def _marked(encoder: Encoder, example: Example) -> str:
    tokens, scored = example.tokens, set(example.scored)
    first = max(len(tokens) - _PREVIEW_TOKENS, 0)
    text = "…" * bool(first)
    for is_scored, run in groupby(range(first, len(tokens)), scored.__contains__):
        places = list(run)
        said = encoder.continuation(tokens[: places[0]], tokens[places[0] : places[-1] + 1])
        text += f"⟦{said}⟧" if is_scored else said
    return text


class Formatter:
    """Turns samples into examples for one model."""

    def __init__(
        self,
        encoder: Encoder,
        context: int,
        *,
        chat: bool | None,
        window: int,
        preview: Preview | None = None,
    ) -> None:
        if chat and not encoder.has_chat_template:
            raise InputError("--chat needs a model with a chat template, and this one has none.")
        self.encoder, self.context, self._window = encoder, context, min(window, context)
        self.chat, self._preview = encoder.has_chat_template if chat is None else chat, preview

    @property
    def settings(self) -> dict[str, Any]:
        """What it takes to word the same samples in the same way again."""
        return {"chat": self.chat, "window": self._window}

    def examples(self, samples: Sequence[Sample], *, closed: bool = False) -> Examples:
        """One for a conversation, and one for each window of running text.

        With `closed`, the token that ends a reply or a text is scored too.
        """
        found, problems = Examples(), []
        is_long = len(samples) > _MANY_SAMPLES or any(p.is_unfinished for p in samples)
        with progress("Tokenising" if is_long else None, len(samples)) as advance:
            for sample in samples:
                try:
                    self._check_specials(sample)
                    encode = self._conversation if sample.messages else self._running
                    for tokens, scored in encode(sample, closed):
                        found.add(tokens, scored, sample)
                except InputError as error:
                    problems.append(f"{sample.where}: {error}")
                    if len(problems) >= _ENOUGH_PROBLEMS:
                        break
                advance(1)
        refuse_all(problems)
        if self._preview:
            self._preview.add(self.encoder, found)
        return found

    def _check_specials(self, sample: Sample) -> None:
        """Text that went through a template already must not be spelt out letter by letter."""
        if self.encoder.special_tokens:
            return
        for text in (sample.lead, sample.text, *(m["content"] for m in sample.messages)):
            if found := self.encoder.special.search(text):
                if not (self.chat and sample.messages and found.start()):
                    raise InputError(f"it holds the special token {found[0]}. {_SPECIAL_REMEDY}")
                warn(f"A message holds {found[0]}, which is spelt out. {_SPECIAL_REMEDY}")

    def _running(self, sample: Sample, closed: bool) -> Iterable[tuple[list[int], list[range]]]:
        return [self._continued(sample)] if sample.lead else self._windows(sample, closed)

    def _continued(self, sample: Sample) -> tuple[list[int], list[range]]:
        """After as much of its lead as fits. It is an excerpt, so no token closes it."""
        ids, at = self._joined(sample.lead, sample.text, verbatim=sample.verbatim)
        start, excess = self.encoder.start, max(len(ids) - self.context, 0)
        if excess and at - excess <= len(start):
            raise InputError(
                f"{len(ids) - at} tokens to score after a prompt, but the model takes "
                f"{self.context}. Shorten it."
            )
        ids = start + ids[len(start) + excess :]
        if not (scored := range(max(at - excess, 1), len(ids))):
            raise InputError("one token leaves nothing to score. Remove the row.")
        return ids, [scored]

    def _windows(self, sample: Sample, closed: bool) -> Iterator[tuple[list[int], list[range]]]:
        start, end, ids = self.encoder.start, self.encoder.end, array("I")
        for part in self.encoder.ids_in_parts(sample.text):
            ids.extend(part)
        if self.encoder.special_tokens == "use":  # it may bring its own
            ids = ids[len(start) :] if ids[: len(start)].tolist() == start else ids
            closed = closed and not set(end) & set(ids[-2:])
        ids.extend(end * (closed and not sample.is_unfinished))
        size = self._window - len(start)
        # With no BOS, a window's first token is not predicted, so windows overlap by one.
        overlap = 0 if start else 1
        if len(ids) <= overlap:
            raise InputError("one token leaves nothing to score. Remove the row.")
        for at in range(0, len(ids) - overlap, size - overlap):
            tokens = start + ids[at : at + size].tolist()
            yield tokens, [range(1, len(tokens))]

    def _conversation(
        self, sample: Sample, closed: bool
    ) -> Iterator[tuple[list[int], list[range]]]:
        ids, turns = self._turns(sample, closed)
        if len(ids) > self.context:
            raise InputError(f"{len(ids)} tokens, but the model takes {self.context}. Shorten it.")
        if not (scored := [span for t in turns if (span := range(max(t.start, 1), t.stop))]):
            raise InputError("no token of the reply can be scored. Lengthen or remove the row.")
        yield ids[: scored[-1].stop], scored

    def _turns(self, sample: Sample, closed: bool) -> tuple[list[int], list[range]]:
        """A conversation's ids, and where its replies lie in them."""
        if self.chat:
            return self.encoder.conversation(sample.messages, sample.arguments, closed=closed)
        return self._plain(sample, closed)

    def _plain(self, sample: Sample, closed: bool) -> tuple[list[int], list[range]]:
        if not sample.without_reply().is_one_prompt or len(sample.messages[-1]) > 2:
            raise InputError("only one prompt and one reply can go without a chat template.")
        ids, at = self._joined(sample.question, sample.answer, verbatim=sample.verbatim)
        end = self.encoder.end
        ids = ids + end * (closed and ids[-1:] != end)
        return ids, [range(at, len(ids))]

    def _joined(self, prompt: str, reply: str, *, verbatim: bool) -> tuple[list[int], int]:
        """The ids of both as plain text, and where the reply begins in them."""
        is_verbatim = verbatim or self.encoder.join == "none" or not prompt
        encoding = self.encoder.plain(prompt + reply if is_verbatim else joined(prompt, reply))
        return encoding.ids, encoding.token_at(len(prompt))
