"""Facts from records: flat, as messages, or as CounterFact, ZsRE and EasyEdit ship them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tllm.ops.core.data.record import Record
from tllm.ops.core.data.records import read_records
from tllm.ops.core.data.unused import apart_from
from tllm.ops.core.errors import InputError, suggestion
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Data
from tllm.ops.core.text.conversations import (
    LIST_FIELDS,
    NO_ARGUMENTS,
    Message,
    is_generated,
    is_scored,
    prompt_of,
    read_conversation,
    with_history,
)
from tllm.ops.edit.facts.pages import page_or_prompts, page_rows
from tllm.ops.edit.facts.subjects import guess_subject
from tllm.ops.edit.settings import OnConflict

_PROMPT = ("prompt", "src", "question", "q", "instruction")
_NEW_TARGET = ("target_new", "new_target", "new_answer", "answer_new")
_TARGET = ("target", "alt", "answer", "a", "response", "completion", "output")
# What the model said before the edit, and benchmarks' further tests. None of it is to be taught.
_SPARE = ("target_old", "old_target", "old_answer", "target_true", "answers", "questions")
_PARAPHRASES = (
    "paraphrases",
    "paraphrase",
    "paraphrase_prompts",
    "rephrase",
    "rephrase_prompt",
    "rephrase_prompts",
)
_NEIGHBORS = (
    *("neighbors", "neighbours", "neighbor", "neighbour"),
    *("neighborhood_prompts", "locality_prompt", "loc"),
)
_COLUMNS = (
    *("prompt", "target", "subject", "requested_rewrite", *LIST_FIELDS, *_NEW_TARGET),
    *_PROMPT[1:],
    *_TARGET[1:],
    *_PARAPHRASES,
    *_NEIGHBORS,
)

_ANY = "\0"  # stands in for a target

Turns = tuple[tuple[str, str], ...]  # roles and what they say
FactKey = tuple[Turns, str]


def key_of(history: Turns, prompt: str) -> FactKey:
    """What a model sees. Case and closing punctuation cannot tell two facts apart."""
    return history, prompt.casefold().rstrip("?\uff1f. ")


@dataclass(frozen=True)
class Fact:
    """A prompt, what should follow it, and the part of it that the fact is about."""

    prompt: str
    target: str
    span: tuple[int, int]  # the subject's characters in the prompt
    where: str
    paraphrases: tuple[str, ...] = ()
    neighbors: tuple[str, ...] = ()
    chat: bool | None = None  # set where the source decides the form
    history: Turns = ()  # the conversation before the prompt
    guessed: bool = False  # whether tllm chose the subject
    distinct: bool = field(default=False, compare=False)  # the user says that it rewords no other
    units: tuple[int, ...] = field(default=(), compare=False)  # those of the bank that hold it

    @property
    def key(self) -> FactKey:
        return key_of(self.history, self.prompt)

    @property
    def subject(self) -> str:
        return self.prompt[self.span[0] : self.span[1]]

    def about(self, subject: str) -> "Fact":
        """The same wording with another subject."""
        start, end = self.span
        prompt = self.prompt[:start] + subject + self.prompt[end:]
        return replace(self, prompt=prompt, span=(start, start + len(subject)))


def as_messages(history: Turns, prompt: str) -> list[Message]:
    return [{"role": role, "content": text} for role, text in (*history, ("user", prompt))]


def as_turns(
    record: Record, messages: Sequence[Message], arguments: Mapping[str, Any] = NO_ARGUMENTS
) -> Turns:
    """An edit knows only who said what."""
    if others := sorted({*arguments}.union(*messages) - {"role", "content", "weight"}):
        raise record.refusal(
            f"an edit cannot use '{others[0]}'. Teach it with `tllm align sft`, or leave it out "
            f"with --ignore-column {others[0]}."
        )
    return tuple((message["role"], message["content"]) for message in messages)


def under_system(history: Turns, system: str | None) -> Turns:
    """The conversation with this system prompt, unless it has its own."""
    own = bool(history) and history[0][0] == "system"
    return history if own or not system else (("system", system), *history)


def read_facts(
    source: Data, target_field: str | None = None, on_conflict: OnConflict = "refuse"
) -> list[Fact]:
    """Check every row, merge exact duplicates, and settle or refuse contradictions."""
    notes: dict[str, list[str]] = {}
    seen: dict[FactKey, Fact] = {}
    disputed = set()

    def parse(record: Record) -> None:
        for own in _rewrites(record):
            add(own, _fact(own, target_field, notes))

    def add(record: Record, fact: Fact) -> None:
        first = seen.setdefault(fact.key, fact)
        if first.target != fact.target:
            if on_conflict in ("refuse", "both"):
                raise record.refusal(
                    f"the target {fact.target!r} contradicts {first.target!r} at {first.where}, "
                    f"for the same prompt {fact.prompt!r}. Keep one, or choose with "
                    "--on-conflict first|last|skip."
                )
            what = "Left out" if on_conflict == "skip" else f"Kept the {on_conflict} of"
            notes.setdefault(f"{what} contradictory facts", []).append(
                f"{first.where} and {fact.where}"
            )
            disputed.add(fact.key)
            seen[fact.key] = fact if on_conflict == "last" else first
        elif first is not fact:
            notes.setdefault("Merged duplicate facts", []).append(f"{fact.where} = {first.where}")
            seen[fact.key] = replace(
                first,
                paraphrases=tuple(dict.fromkeys(first.paraphrases + fact.paraphrases)),
                neighbors=tuple(dict.fromkeys(first.neighbors + fact.neighbors)),
            )

    read_records(source, parse, _COLUMNS, page_rows, matters=apart_from(*_SPARE), name="facts")
    for note, places in notes.items():
        note_places(note, places)
    facts = [fact for key, fact in seen.items() if on_conflict != "skip" or key not in disputed]
    if not facts:
        raise InputError("Every fact is contradicted, so --on-conflict skip leaves none.")
    return facts


def listed_row(fact: Fact) -> dict[str, Any]:
    """The row that `read_facts` reads as this very fact."""
    prompt, (start, end) = fact.prompt, fact.span
    if not fact.guessed and ("{}" in prompt or _match(prompt, fact.subject) != fact.span):
        prompt = prompt if "{}" in fact.subject else prompt[:start] + "{}" + prompt[end:]
    row: dict[str, Any] = {"prompt": prompt, "target": fact.target}
    if not (fact.guessed and guess_subject(prompt) == fact.span):
        row["subject"] = fact.subject
    row |= {"chat": fact.chat} | history_row(fact.history)
    return row | ({"distinct": True} if fact.distinct else {})


def history_row(history: Turns) -> dict[str, Any]:
    return {"history": [{"role": r, "content": text} for r, text in history]} if history else {}


def read_removals(source: Data, target_field: str | None = None) -> list[Fact]:
    """Facts, or prompts alone, whose target is then empty. A line of plain text is a prompt."""

    def parse(record: Record) -> list[Fact]:
        return [_removal(own, target_field) for own in _rewrites(record)]

    def is_telling(name: str) -> bool:
        return name not in (*_TARGET, *_NEW_TARGET) and apart_from(*_SPARE)(name)

    rows = read_records(source, parse, _COLUMNS, page_or_prompts, matters=is_telling, name="remove")
    return [fact for row in rows for fact in row]


def _removal(record: Record, target_field: str | None) -> Fact:
    """Read as a fact, with a stand-in for any target that it lacks."""
    name = next(
        (n for n in (*LIST_FIELDS, "prompt") if isinstance(record.fields.get(n), list)), None
    )
    if name and (turns := record.fields[name]) and isinstance(last := turns[-1], Mapping):
        speaker = "role" if "role" in last else "from"
        if last.get(speaker) in ("user", "human") and not record.has(*_TARGET, *_NEW_TARGET):
            reply = {speaker: "assistant", "content" if "content" in last else "value": _ANY}
            record = record.with_fields({name: [*turns, reply]})
    elif not record.has(
        *_TARGET, *_NEW_TARGET, target_field or "", *("text",) * is_generated(record)
    ):
        record, target_field = record.with_fields({"target": _ANY}), "target"
    fact = _fact(record, target_field, {})
    return replace(fact, target="") if fact.target == _ANY else fact


def note_places(note: str, places: Sequence[str]) -> None:
    if places:
        more = f" and {len(places) - 3} more" if len(places) > 3 else ""
        warn(f"{note}: {'; '.join(places[:3])}{more}.")


def _tidy(text: str) -> str:
    """Spacing that nobody can see in a spreadsheet should not change the weights."""
    return re.sub("[ \t\u00a0\u202f]+", " ", re.sub("[\u200b\ufeff]", "", text)).strip()


def _fact(record: Record, target_field: str | None, notes: dict[str, list[str]]) -> Fact:
    def note(what: str, detail: str = "") -> None:
        notes.setdefault(what, []).append(f"{record.where} {detail}".strip())

    record, history = _from_conversation(record)
    prompt, target = _tidy(prompt_of(record, _PROMPT)), _target(record, target_field, note)
    subject = _tidy(record.optional_text("subject") or "")
    if not prompt or not target:
        raise record.refusal(f"'{'target' if prompt else 'prompt'}' is empty. Fill it in.")
    if subject and "{}" in prompt and "{}" not in subject:
        start = prompt.index("{}")
        prompt, span = prompt.replace("{}", subject, 1), (start, start + len(subject))
    elif subject:
        span = _find(record, prompt, subject)
        if prompt[span[0] : span[1]] != subject:
            note("Matched the subject ignoring case", repr(subject))
    elif "{}" in prompt:
        raise record.refusal("the prompt has {} but 'subject' is missing. Add the subject.")
    else:
        span = guess_subject(prompt)
    paraphrases = [text.replace("{}", subject, 1) for text in record.texts(*_PARAPHRASES)]
    neighbors = [*record.texts(*_NEIGHBORS), *_nested_prompts(record, record.get("locality"))]
    neighbors = [text.removeprefix("nq question: ") for text in neighbors]
    return Fact(
        prompt,
        target,
        span,
        record.where,
        _tidied(paraphrases),
        _tidied(neighbors),
        chat=None if record.get("chat") is None else record.truth("chat"),
        history=history,
        guessed=not subject,
        distinct=record.has("distinct") and record.truth("distinct"),
    )


def _target(record: Record, named: str | None, note: Callable[[str], None]) -> str:
    if named is None and "alt" in record.fields and not record.has("target", *_NEW_TARGET):
        # ZsRE has two candidates. MEMIT and EAMET write the first true answer.
        named = "answers" if "answers" in record.fields else "alt"
        note(f"Took ZsRE targets from '{named}' (see --target-field)")
    if named is not None and named not in record.fields:
        raise record.refusal(f"no field '{named}'. {suggestion(named, record.fields)}")
    names: tuple[str, ...] = _TARGET
    if named is not None or (record.has(*_NEW_TARGET) and "target" not in record.chosen):
        record.used.update((*_TARGET, *_NEW_TARGET * bool(named)))  # those are old, or not meant
        names = (named,) if named else _NEW_TARGET
    elif "target" in record.chosen:
        record.used.update(_NEW_TARGET)
    value = record.get(*names)
    if isinstance(value, list):
        if len(value) > 1 and not named:
            note("Taught the first of several spellings of a target")
        value = value[0]
    value = value.get("str") if isinstance(value, dict) else value
    target = record.text(*names) if value is None else record.as_text(value, names[0])
    # Indentation that follows a line break can be seen, and is meant.
    return target.strip() if "\n" in target.strip() else _tidy(target)


def _from_conversation(record: Record) -> tuple[Record, Turns]:
    """A conversation's last two messages are the prompt and the target, after their history."""
    is_listed = record.has(*LIST_FIELDS) or isinstance(record.fields.get("prompt"), list)
    if not (is_listed or is_generated(record)):
        history = as_turns(record, with_history(record, []))
        return record.with_fields({"chat": True} if history else {}), history
    found = read_conversation(record, (*_NEW_TARGET, *_TARGET))
    turns = as_turns(record, found.messages, found.arguments)
    if [role for role, _ in turns[-2:]] != ["user", "assistant"] or not is_scored(
        found.messages[-1]
    ):
        raise record.refusal("'messages' must end with a user's turn and the reply to teach.")
    fields = dict.fromkeys((*_PROMPT, *_NEW_TARGET, *_TARGET, "input", "context"))
    fields |= {"prompt": turns[-2][1], "target": turns[-1][1]}
    fields |= {"chat": True} if is_listed or turns[:-2] else {}
    if record.has(*(name for name in (*_PROMPT, *_TARGET) if name not in record.used)):
        raise record.refusal("it has 'messages' and a prompt or target too. Keep one form.")
    return replace(record.with_fields(fields), chosen=()), turns[:-2]


def _tidied(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(_tidy, texts)))


def _rewrites(record: Record) -> list[Record]:
    """CounterFact's `requested_rewrite`, or each of MQuAKE's. The row's own answers follow them."""
    if (given := record.get("requested_rewrite")) is None:
        return [record]
    rewrites = given if isinstance(given, list) else [given]
    if not all(isinstance(rewrite, dict) for rewrite in rewrites):
        raise record.refusal("'requested_rewrite' must hold facts with 'prompt' and 'target_new'.")
    others = (*_PROMPT, *_NEW_TARGET, *_TARGET)
    record.used.update(others)
    return [record.with_fields(dict.fromkeys(others) | rewrite) for rewrite in rewrites]


def _nested_prompts(record: Record, value: object) -> Iterator[str]:
    """EasyEdit's locality: records with a `prompt`, alone or in lists, perhaps grouped by kind."""
    if isinstance(value, dict) and "prompt" in value:
        yield from Record(value, record.where).texts("prompt")
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nested_prompts(record, item)
    elif isinstance(value, str):
        yield value


def _match(prompt: str, subject: str) -> tuple[int, int] | None:
    """The first match as whole words; failing that, ignoring case; failing that, inside a word."""
    literal = re.escape(subject)
    whole = rf"(?<!\w){literal}(?!\w)"
    for pattern in (whole, f"(?i){whole}", literal):
        if match := re.search(pattern, prompt):
            return match.span()
    return None


def _find(record: Record, prompt: str, subject: str) -> tuple[int, int]:
    if span := _match(prompt, subject):
        return span
    raise record.refusal(
        f"the subject {subject!r} is not in the prompt {prompt!r}. Spell them alike, "
        "or mark its place with {}."
    )
