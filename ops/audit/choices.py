"""Multiple-choice questions in the layout of WMDP and MMLU."""

from dataclasses import dataclass
from os import PathLike
from string import ascii_uppercase

from tllm.ops.core.passages import Data, Passage, turn
from tllm.ops.core.records import Record, parse_rows, read_records

_COLUMNS = ("question", "choices", "answer", "a", "b")


@dataclass(frozen=True)
class Question:
    text: str
    choices: list[str]
    answer: int
    where: str

    def passages(self) -> list[Passage]:
        """The lettered question, answered with each letter in turn."""
        letters = ascii_uppercase[: len(self.choices)]
        lines = [f"{a}. {b.strip()}" for a, b in zip(letters, self.choices, strict=True)]
        prompt = turn("user", "\n".join([self.text.strip(), *lines, "Answer:"]))
        return [Passage(self.where, messages=(prompt, turn("assistant", x))) for x in letters]


def read_questions(source: Data) -> list[Question]:
    if isinstance(source, str | PathLike):
        return read_records(source, _question, _COLUMNS)
    return parse_rows(enumerate(source, 1), "choices", _question, _COLUMNS)


def _question(record: Record) -> Question:
    listed = record.get("choices")
    if isinstance(listed, list):  # a blank choice keeps its place, or the answer would move
        choices = [record.as_text(choice, "choices") for choice in listed]
    else:
        columns = (record.optional_text(letter.lower()) or "" for letter in ascii_uppercase)
        choices = record.texts("choices") or "\0".join(columns).rstrip("\0").split("\0")
    if not 2 <= len(choices) <= len(ascii_uppercase):
        raise record.refusal("give 2 to 26 'choices', or columns A, B and so on.")
    answer = record.text("answer").strip().upper().removesuffix(".0")
    names = {name: i for i in range(len(choices)) for name in (str(i), ascii_uppercase[i])}
    if answer not in names:
        raise record.refusal(
            f"'answer' must be a choice's letter, or its number from 0 to {len(choices) - 1}."
        )
    return Question(record.text("question"), choices, names[answer], record.where)
