"""An instruction file's rows, their tasks, and their noisy forms. No torch here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from tllm.ops.align.noise.perturbing import perturb
from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.core.errors import InputError
from tllm.ops.core.passages import (
    COLUMNS,
    PROMPT_FIELDS,
    RESPONSE_FIELDS,
    Data,
    Example,
    Formatter,
    Passage,
    conversation,
    read_data,
    turn,
)
from tllm.ops.core.progress import warn
from tllm.ops.core.records import Record
from tllm.ops.core.tokens import Message

SUPPLIED = "supplied"  # the kind of a row's own noisy instructions
_FIELD = "{input}"
_MOST_LABELS, _LONGEST_LABEL = 20, 5


@dataclass(frozen=True)
class Item:
    where: str
    task: str
    instruction: str
    input: str
    target: str
    noisy: tuple[str, ...] = ()
    earlier: tuple[Message, ...] = ()

    @property
    def passage(self) -> Passage:
        if _FIELD in self.instruction:
            prompt = self.instruction.replace(_FIELD, self.input)
        else:
            prompt = f"{self.instruction}\n\n{self.input}"
        exchange = (turn("user", prompt.strip()), turn("assistant", self.target))
        return Passage(self.where, messages=(*self.earlier, *exchange))


def read_items(source: Data) -> list[Item]:
    return read_data(source, _item, (*PROMPT_FIELDS, "target", *COLUMNS))


def _item(record: Record) -> Item:
    earlier: Sequence[Message] = ()
    if record.get("messages") is None:
        instruction = record.text("instruction", *PROMPT_FIELDS).strip()
        target = record.text("target", *RESPONSE_FIELDS).strip()
    else:
        *earlier, asked, reply = conversation(record, record.messages("messages")).messages
        instruction, target = asked["content"], reply["content"]
    given = record.get("noisy")
    noisy = record.texts("noisy") if isinstance(given, list) else [record.optional_text("noisy")]
    return Item(
        record.where,
        (record.optional_text("task") or instruction).strip(),
        instruction,
        (record.optional_text("input", "context") or "").strip(),
        target,
        tuple(text.strip() for text in noisy if text),
        tuple(earlier),
    )


def label_sets(items: Sequence[Item]) -> dict[str, list[str]]:
    """The labels of each task that has a few short targets, which repeat."""
    targets: dict[str, list[str]] = {}
    for item in items:
        targets.setdefault(item.task, []).append(item.target)
    return {
        task: labels
        for task, found in targets.items()
        if 2 <= len(labels := sorted(set(found))) <= min(_MOST_LABELS, len(found) // 2)
        and all(len(label.split()) <= _LONGEST_LABEL for label in labels)
    }


@dataclass(frozen=True)
class Noiser:
    """Turns items into examples, clean or noisy."""

    words: Formatter
    settings: NoiseSettings
    labels: dict[str, list[str]]

    def noisy(self, item: Item, kind: str, chance: Random) -> Item:
        if kind == SUPPLIED:
            return replace(item, instruction=chance.choice(item.noisy))
        names = " ".join(self.labels.get(item.task, ())) * self.settings.protect
        protected = set(re.findall(r"\w+", names.lower()))
        changed = perturb(item.instruction, kind, self.settings.strength, chance, protected)
        return replace(item, instruction=changed)

    def example(self, item: Item, *, closed: bool, fallback: Item | None = None) -> Example:
        """Too long a row loses the end of its input, never its target; or becomes `fallback`."""
        while True:
            try:
                return self.words.examples([item.passage], closed=closed)[0].last_turn()
            except InputError:
                if not item.input and fallback is None:
                    raise
            warn("Some rows were too long for the model, so their input or noise was cut.")
            if fallback and not item.input:
                return self.example(fallback, closed=closed)
            item = replace(item, input=item.input[: len(item.input) * 7 // 8])

    def answering(self, prompt: Example, answer: Example) -> Example:
        """One example's prompt before exactly the other's target tokens."""
        start = prompt.tokens[: prompt.scored[0]][len(answer.labels) - self.words.context :]
        tokens = start + answer.labels
        return Example(tokens, list(range(len(start), len(tokens))))
