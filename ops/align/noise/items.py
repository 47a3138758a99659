"""An instruction file's rows, their tasks, and their noisy forms. No torch here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from tllm.ops.align.noise.perturbing import perturb
from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Data
from tllm.ops.core.text.conversations import (
    PROMPT_FIELDS,
    RESPONSE_FIELDS,
    Message,
    Turn,
    read_conversation,
)
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import COLUMNS, Sample, as_sample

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
    arguments: Mapping[str, Any] = field(default_factory=dict)
    reply_fields: Mapping[str, Any] = field(default_factory=dict)  # such as its reasoning

    @property
    def sample(self) -> Sample:
        if _FIELD in self.instruction:
            prompt = self.instruction.replace(_FIELD, self.input)
        else:
            prompt = "\n\n".join(filter(None, [self.instruction, self.input]))
        reply = {"role": "assistant", "content": self.target, **self.reply_fields}
        return Sample(self.where, (*self.earlier, Turn("user", prompt), reply), self.arguments)


def read_items(source: Data) -> list[Item]:
    return read_records(source, _item, (*PROMPT_FIELDS, "target", *COLUMNS))


def _item(record: Record) -> Item:
    # Noise goes into the instruction alone, so the rest of the prompt is kept apart from it.
    rest = ("input", "context", *(("prompt", "question") * record.has("instruction")))
    given_input = record.optional_text(*rest) or ""
    found = read_conversation(record.with_fields(dict.fromkeys(rest)), ("target", *RESPONSE_FIELDS))
    if len(found.messages) < 2:
        record.text("instruction", *PROMPT_FIELDS), record.text("target", *RESPONSE_FIELDS)
    *earlier, asked, reply = as_sample(record, found).messages
    if asked["role"] != "user":
        raise record.refusal("noise goes into the last prompt, so that must be the user's.")
    instruction = asked["content"]
    given = record.get("noisy")
    noisy = record.texts("noisy") if isinstance(given, list) else [record.optional_text("noisy")]
    return Item(
        record.where,
        (record.optional_text("task") or instruction).strip(),
        instruction,
        given_input,
        reply["content"],
        tuple(text.strip() for text in noisy if text),
        tuple(earlier),
        found.arguments,
        {key: value for key, value in reply.items() if key not in {"role", "content"}},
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
                return self.words.examples([item.sample], closed=closed)[0].last_turn()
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
