"""`--keep`: prompts whose answers must not change."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tllm.ops.core.data.formats import Rows
from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.settings import Place
from tllm.ops.core.text.prompts import PROMPT_COLUMNS, parse_prompt, shapes_prompt
from tllm.ops.edit.facts.pages import holds_records
from tllm.ops.edit.facts.records import Fact, Turns, as_turns, key_of


@dataclass(frozen=True)
class Kept:
    """A prompt, after any earlier turns."""

    history: Turns
    prompt: str
    where: str


def _lines(text: str, columns: Collection[str]) -> Rows | None:
    lines = [line.strip() for line in text.split("\n")]
    if holds_records(lines, columns):
        return None
    return ((number, {"prompt": line}) for number, line in enumerate(lines, 1) if line)


def read_kept(source: Place, facts: Sequence[Fact]) -> list[Kept]:
    """Records with `prompt` or `messages`, or plain text with one prompt a line."""
    edited = {fact.key: fact for fact in facts}

    def parse(record: Record) -> Kept:
        asked = parse_prompt(record.with_fields({"question": record.get("question", "q")}))
        turns = as_turns(record, asked.messages, asked.arguments)
        if turns[-1][0] != "user":
            raise record.refusal("'messages' must end with a user's turn.")
        kept = Kept(tuple(turns[:-1]), turns[-1][1].strip(), record.where)
        if fact := edited.get(key_of(kept.history, kept.prompt)):
            raise record.refusal(f"it is to be kept, but {fact.where} edits it. Remove one.")
        return kept

    return read_records(source, parse, (*PROMPT_COLUMNS, "q"), _lines, matters=shapes_prompt)
