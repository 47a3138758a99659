"""Questions, and the rewards that can be given to their solutions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tllm.ops.core.data.numbers import doubt_about, parse_number
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.data.user_code import call_for_number, code_file, load_callable
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.reading import read_options
from tllm.ops.core.settings import Data
from tllm.ops.core.text.conversations import LIST_FIELDS, Conversation, prompt_of, read_conversation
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
    return read_records(source, _question, (*columns, *LIST_FIELDS), name="questions")


def _question(record: Record) -> Question:
    import numpy as np

    answer = record.optional_text("answer")  # GSM8K keeps its working in the same field
    found = read_conversation(record, (), mask_prompt=False) if not record.has("problem") else None
    if found and found.messages:
        asked = found.without_reply()
        if not asked.is_one_prompt:
            raise record.refusal("the search words its own prompts, so give one question alone.")
        text, answer = asked.messages[0]["content"], answer or _reply(found)
    else:
        text = prompt_of(record, _FIELDS)
    # As a spreadsheet writes a number. In a worked answer, 1,287 has a thousands comma.
    if answer and "%" not in answer and not answer.isdecimal() and not doubt_about(answer):
        number = parse_number(answer, read_options().decimal)
        answer = answer if number is None else np.format_float_positional(number, trim="-")
    expected = answer and (extract(answer) or normalise(answer))
    return Question(text.strip(), record.where, record.label(), expected)


def _reply(found: Conversation) -> str | None:
    return str(found.messages[-1]["content"]) if len(found.messages) > 1 else None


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
        what = f"{question.where}: the reward function"
        return call_for_number(what, function, question.text, solution, answer)

    return lambda question: lambda solution, answer, _: judge(question, solution, answer)


def _load(reference: str) -> Reward:
    if not code_file(reference).is_file():
        raise InputError(
            f"--reward {reference}: give {', '.join(_BUILT_IN)}, or FILE.py:FUNCTION with a file "
            "that exists."
        )
    return load_callable(reference, "reward", "question, solution, answer")
