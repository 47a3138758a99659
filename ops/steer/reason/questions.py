"""Questions, and the rewards that can be given to their solutions."""

import math
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from tllm.ops.core.errors import InputError, RunError, first_line, refuse_all
from tllm.ops.core.passages import Data
from tllm.ops.core.records import Record, parse_rows, read_records
from tllm.ops.steer.reason.answers import Answer, extract, normalise
from tllm.ops.steer.reason.search import Judge, agrees

Reward = Callable[[str, str, str], float]  # (question, solution, its answer) -> 0 to 1
_FIELDS = ("question", "prompt", "problem")
_BUILT_IN = ("majority", "oracle", "none")


@dataclass(frozen=True)
class Question:
    text: str
    where: str
    id: str | int | None = None
    expected: Answer = None


def read_questions(source: Data) -> list[Question]:
    columns = (*_FIELDS, "answer", "id")
    if isinstance(source, str | PathLike):
        return read_records(source, _question, columns)
    return parse_rows(enumerate(source, 1), "questions", _question, columns)


def _question(record: Record) -> Question:
    answer = record.optional_text("answer")  # GSM8K keeps its working in the same field
    expected = answer and (extract(answer) or normalise(answer))
    return Question(record.text(*_FIELDS).strip(), record.where, record.label(), expected)


def make_judges(reward: str | Reward, questions: Sequence[Question]) -> Callable[[Question], Judge]:
    if reward == "majority":
        return lambda _: agrees
    if reward == "none":
        return lambda _: lambda *_: None
    if reward == "oracle":
        unknown = (question for question in questions if question.expected is None)
        refuse_all([f"{q.where}: --reward oracle needs an 'answer' here." for q in unknown])
        return lambda question: lambda _, answer, __: float(answer == question.expected)
    function = _load(reward) if isinstance(reward, str) else reward

    def judge(question: Question, solution: str, answer: str) -> float:
        try:
            value = float(function(question.text, solution, answer))
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise RunError(f"{question.where}: the reward function failed ({cause}).") from error
        if not math.isfinite(value):
            raise RunError(f"{question.where}: the reward function gave {value}.")
        return value

    return lambda question: lambda solution, answer, _: judge(question, solution, answer)


def _load(reference: str) -> Reward:
    """Runs the user's own file, which the flag asks for."""
    file, name = (
        (reference, "reward") if reference.endswith(".py") else reference.rpartition(":")[::2]
    )
    if not Path(file).is_file():
        raise InputError(
            f"--reward {reference}: give {', '.join(_BUILT_IN)}, or FILE.py:FUNCTION with a file "
            "that exists."
        )
    try:
        function: Reward | None = runpy.run_path(file).get(name)
    except Exception as error:
        raise InputError(f"{file} does not run ({first_line(error)}).") from error
    if not callable(function):
        raise InputError(f"{file} has no function {name}(question, solution, answer).")
    return function
