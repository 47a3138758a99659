"""Facts from records: flat, as messages, or as CounterFact, ZsRE and EasyEdit ship them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from tllm.ops.core.errors import InputError, suggestion
from tllm.ops.core.progress import warn
from tllm.ops.core.records import Record, parse_rows, read_records
from tllm.ops.core.text_files import Source
from tllm.ops.core.tokens import Message
from tllm.ops.edit.pages import page_rows
from tllm.ops.edit.settings import OnConflict
from tllm.ops.edit.subjects import guess_subject

_PROMPT = ("prompt", "src", "question", "q")
_TARGET = ("target", "target_new", "alt", "answer", "a", "response")
_PARAPHRASES = (
    "paraphrases",
    "paraphrase",
    "paraphrase_prompts",
    "rephrase",
    "rephrase_prompt",
    "rephrase_prompts",
)
_NEIGHBORS = ("neighbors", "neighbours", "neighborhood_prompts", "locality_prompt", "loc")
_COLUMNS = (
    *("prompt", "target", "subject", "requested_rewrite", "messages"),
    *_PROMPT[1:],
    *_TARGET[1:],
    *_PARAPHRASES,
    *_NEIGHBORS,
)

Turns = tuple[tuple[str, str], ...]  # roles and what they say
FactSource = Source | Iterable[Mapping[str, Any]]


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

    @property
    def key(self) -> tuple[Turns, str]:
        """What a model sees. Case and closing punctuation cannot tell two facts apart."""
        return self.history, self.prompt.casefold().rstrip("?\uff1f. ")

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


def under_system(history: Turns, system: str | None) -> Turns:
    """The conversation with this system prompt, unless it has its own."""
    own = bool(history) and history[0][0] == "system"
    return history if own or not system else (("system", system), *history)


def read_facts(
    source: FactSource, target_field: str | None = None, on_conflict: OnConflict = "refuse"
) -> list[Fact]:
    """Check every row, merge exact duplicates, and settle or refuse contradictions."""
    notes: dict[str, list[str]] = {}
    seen: dict[tuple[Turns, str], Fact] = {}
    disputed = set()

    def parse(record: Record) -> None:
        fact = _fact(record, target_field, notes)
        first = seen.setdefault(fact.key, fact)
        if first.target != fact.target:
            if on_conflict == "refuse":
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

    if isinstance(source, str | PathLike):
        read_records(source, parse, _COLUMNS, page_rows)
    else:
        parse_rows(enumerate(source, 1), "facts", parse, _COLUMNS)
    for note, places in notes.items():
        note_places(note, places)
    facts = [fact for key, fact in seen.items() if on_conflict != "skip" or key not in disputed]
    if not facts:
        raise InputError("Every fact is contradicted, so --on-conflict skip leaves none.")
    return facts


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

    record, history = _from_conversation(_flattened(record))
    if (
        target_field is None
        and record.get("target", "target_new") is None
        and "alt" in record.fields
    ):
        # ZsRE has two candidates. MEMIT and EAMET write the first true answer.
        target_field = "answers" if "answers" in record.fields else "alt"
        note(f"Took ZsRE targets from '{target_field}' (see --target-field)")
    if target_field is not None:
        if target_field not in record.fields:
            raise record.refusal(
                f"no field '{target_field}'. {suggestion(target_field, record.fields)}"
            )
        value = record.get(target_field)
        record = Record(
            {**record.fields, "target": value[0] if isinstance(value, list) else value},
            record.where,
        )
    prompt = _tidy(record.text(*_PROMPT))
    target = _tidy(record.text(*(("target",) if target_field else _TARGET)))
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
    )


def _from_conversation(record: Record) -> tuple[Record, Turns]:
    """The last two `messages` are the prompt and the target, and the rest is their history."""
    fields, turns = dict(record.fields), list[tuple[str, str]]()
    if record.get("messages") is not None:
        turns = [(turn["role"], turn["content"]) for turn in record.messages("messages")]
        if [role for role, _ in turns[-2:]] != ["user", "assistant"]:
            raise record.refusal("'messages' must end with a user's turn and the reply to teach.")
        if record.get(*_PROMPT, *_TARGET) is not None:
            raise record.refusal("it has 'messages' and a prompt or target too. Keep one form.")
        fields |= {"target": turns.pop()[1], "prompt": turns.pop()[1], "chat": True}
    elif record.get("history") is not None:
        turns = [(turn["role"], turn["content"]) for turn in record.messages("history")]
    history = under_system(tuple(turns), record.optional_text("system"))
    return Record(fields | ({"chat": True} if history else {}), record.where), history


def _tidied(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(_tidy, texts)))


def _flattened(record: Record) -> Record:
    fields = dict(record.fields)
    rewrite = record.get("requested_rewrite")
    if isinstance(rewrite, list) and len(rewrite) == 1:
        rewrite = rewrite[0]
    if isinstance(rewrite, dict):
        fields |= rewrite
    elif rewrite is not None:
        raise record.refusal("'requested_rewrite' must hold one fact. Give each its own row.")
    for name in _TARGET:
        if isinstance(fields.get(name), dict):
            fields[name] = fields[name].get("str")
    return Record(fields, record.where)


def _nested_prompts(record: Record, groups: object) -> Iterator[str]:
    """EasyEdit's locality: {kind: {prompt: ...}} or {kind: [{prompt: ...}, ...]}."""
    if not isinstance(groups, dict):
        return
    for group in groups.values():
        for item in group if isinstance(group, list) else [group]:
            if isinstance(item, dict):
                yield from Record(item, record.where).texts("prompt")


def _find(record: Record, prompt: str, subject: str) -> tuple[int, int]:
    """The first match as whole words; failing that, ignoring case; failing that, inside a word."""
    literal = re.escape(subject)
    whole = rf"(?<!\w){literal}(?!\w)"
    for pattern in (whole, f"(?i){whole}", literal):
        if match := re.search(pattern, prompt):
            return match.span()
    raise record.refusal(
        f"the subject {subject!r} is not in the prompt {prompt!r}. Spell them alike, "
        "or mark its place with {}."
    )
