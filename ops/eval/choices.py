"""Multiple-choice questions in the layout of WMDP, MMLU or ARC."""

from dataclasses import dataclass
from string import ascii_uppercase

from tllm.ops.core.data.formats import json_rows
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import refuse_all
from tllm.ops.core.settings import Data
from tllm.ops.core.text.conversations import Turn, prompt_of
from tllm.ops.core.text.samples import Sample

_COLUMNS = ("question", "choices", "answer", "a", "b")


@dataclass(frozen=True)
class ChoiceQuestion:
    text: str
    choices: list[str]
    answer: int
    where: str

    def samples(self) -> list[Sample]:
        """The lettered question, answered with each letter in turn."""
        letters = ascii_uppercase[: len(self.choices)]
        lines = [f"{a}. {b.strip()}" for a, b in zip(letters, self.choices, strict=True)]
        prompt = Turn("user", "\n".join([self.text.strip(), *lines, "Answer:"]))
        return [Sample(self.where, messages=(prompt, Turn("assistant", x))) for x in letters]


def read_questions(source: Data) -> list[ChoiceQuestion]:
    """An `answer` may give a choice's place or its text. The file as a whole must show which."""
    rows = read_records(source, _readings, _COLUMNS, name="choices")
    by_place, by_text = ([row[way] for row in rows] for way in (0, 1))
    whole = [list(filter(None, found)) for found in (by_place, by_text) if all(found)]
    if len(whole) == 1:
        return whole[0]
    refuse_all(
        [
            f"{place.where}: the answer is ambiguous: it names one choice by its place, and is the "
            "text of another. Give --column answer_index=answer or --column answer_text=answer."
            for place, text in rows
            if place and text and place.answer != text.answer
        ]
    )
    return [question for place, text in rows if (question := place or text)]


def _choices(record: Record) -> tuple[list[str], list[str]]:
    """Their texts, and the labels that the row gives them."""
    listed, labels = record.get("choices", "options"), []
    if isinstance(listed, str) and listed.lstrip().startswith("{"):
        ((_, listed), *_) = json_rows(listed)
    if isinstance(listed, dict):  # ARC
        parts = record.part("choices", listed)
        listed, labels = parts.get("text"), parts.texts("label")
    if isinstance(listed, list):  # a blank choice keeps its place, or the answer would move
        return [record.as_text(choice, "choices") for choice in listed], labels
    if record.has("choices", "options"):
        return record.texts("choices", "options"), labels
    columns = (record.optional_text(letter.lower()) or "" for letter in ascii_uppercase)
    return "\0".join(columns).rstrip("\0").split("\0"), labels


def _are_strings(listed: object) -> bool:
    return isinstance(listed, list) and all(isinstance(choice, str) for choice in listed)


def _readings(record: Record) -> tuple[ChoiceQuestion | None, ChoiceQuestion | None]:
    """With the answer as a choice's place, and as its text."""
    choices, labels = _choices(record)
    if not 2 <= len(choices) <= len(ascii_uppercase):
        raise record.refusal("give 2 to 26 'choices', or columns A, B and so on.")
    if record.has("answer_index", "answerkey", "answer_text"):
        record.used.update(("answer", "answer_text"))
    answer = record.text("answer_index", "answerkey", "answer_text", "answer").strip()
    places = {name: i for i in range(len(choices)) for name in (str(i), ascii_uppercase[i])}
    places = {label.upper(): i for i, label in enumerate(labels)} or places
    texts = {choice.strip(): i for i, choice in enumerate(choices)}
    place, text = places.get(answer.upper().removesuffix(".0")), texts.get(answer)
    if record.has("answer_index", "answerkey"):
        text = None
    elif record.has("answer_text"):
        place = None
    elif type(record.fields["answer"]) is int and _are_strings(record.get("choices", "options")):
        text = None  # MMLU's number is of another type than its choices
    if place is None and text is None:
        raise record.refusal(
            "'answer' must be a choice's text, its letter, or its number from 0 to "
            f"{len(choices) - 1}."
        )
    question = prompt_of(record, ("question",))
    first, second = (
        None if at is None else ChoiceQuestion(question, choices, at, record.where)
        for at in (place, text)
    )
    return first, second
