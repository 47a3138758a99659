"""Facts from records in tllm's flat layout, or as CounterFact, ZsRE and EasyEdit ship them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from tllm.ops.core.errors import suggestion
from tllm.ops.core.progress import warn
from tllm.ops.core.records import Record, parse_rows, read_records
from tllm.ops.core.text_files import Source

_PROMPT = ("prompt", "src", "question")
_TARGET = ("target", "target_new", "alt", "answer")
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
    *("prompt", "target", "subject", "requested_rewrite"),
    *_PROMPT[1:],
    *_TARGET[1:],
    *_PARAPHRASES,
    *_NEIGHBORS,
)
_WORD = re.compile(r"\w+(?:[-.&]\w+|['\u2019](?!s\b)\w+)*")
_SMALL_WORDS = """a an the in on at of by to for from with as what which who whom whose where when
why how is are was were do does did can has have i it our my your his her their its this that name
tell please q question answer"""
_NOT_NAMES = frozenset(_SMALL_WORDS.split())
_INSIDE_NAMES = frozenset(("of", "the", "de", "del", "der", "di", "du", "da", "la", "van", "von"))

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
    chat: bool | None = None  # set for facts from earlier edits, which keep their form

    @property
    def subject(self) -> str:
        return self.prompt[self.span[0] : self.span[1]]

    def about(self, subject: str) -> "Fact":
        """The same wording with another subject."""
        start, end = self.span
        prompt = self.prompt[:start] + subject + self.prompt[end:]
        return replace(self, prompt=prompt, span=(start, start + len(subject)))


def read_facts(source: FactSource, target_field: str | None = None) -> list[Fact]:
    """Check every row, merge exact duplicates and refuse contradictions."""
    notes: dict[str, list[str]] = {}
    seen: dict[str, Fact] = {}

    def parse(record: Record) -> Fact:
        fact = _fact(record, target_field, notes)
        first = seen.setdefault(fact.prompt, fact)
        if first.target != fact.target:
            raise record.refusal(
                f"the target {fact.target!r} contradicts {first.target!r} at {first.where}, for "
                f"the same prompt {fact.prompt!r}. Keep one."
            )
        if first is not fact:
            notes.setdefault("Merged duplicate facts", []).append(f"{fact.where} = {first.where}")
            seen[fact.prompt] = replace(
                first,
                paraphrases=tuple(dict.fromkeys(first.paraphrases + fact.paraphrases)),
                neighbors=tuple(dict.fromkeys(first.neighbors + fact.neighbors)),
            )
        return fact

    if isinstance(source, str | PathLike):
        read_records(source, parse, _COLUMNS)
    else:
        parse_rows(enumerate(source, 1), "facts", parse, _COLUMNS)
    for note, places in notes.items():
        more = f" and {len(places) - 3} more" if len(places) > 3 else ""
        warn(f"{note}: {'; '.join(places[:3])}{more}.")
    return list(seen.values())


def _tidy(text: str) -> str:
    """Spacing that nobody can see in a spreadsheet should not change the weights."""
    return re.sub("[ \t\u00a0\u202f]+", " ", re.sub("[\u200b\ufeff]", "", text)).strip()


def _fact(record: Record, target_field: str | None, notes: dict[str, list[str]]) -> Fact:
    def note(what: str, detail: str = "") -> None:
        notes.setdefault(what, []).append(f"{record.where} {detail}".strip())

    record = _flattened(record)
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
        note("No subject given, so tllm chose one", repr(prompt[span[0] : span[1]]))
    paraphrases = [text.replace("{}", subject, 1) for text in record.texts(*_PARAPHRASES)]
    neighbors = [*record.texts(*_NEIGHBORS), *_nested_prompts(record, record.get("locality"))]
    neighbors = [text.removeprefix("nq question: ") for text in neighbors]
    return Fact(prompt, target, span, record.where, _tidied(paraphrases), _tidied(neighbors))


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


def guess_subject(prompt: str) -> tuple[int, int]:
    """The longest run of capitalised words, the later on a tie; with none, the last real word."""
    words = list(_WORD.finditer(prompt))
    runs: list[tuple[int, int, int]] = []  # words, start, end
    for word in words:
        text = word[0]
        if text.lower() in _NOT_NAMES or (text == text.lower() and not text[0].isdigit()):
            continue
        if runs and set(prompt[runs[-1][2] : word.start()].split()) <= _INSIDE_NAMES:
            count, start, _ = runs.pop()
            runs.append((count + 1, start, word.end()))
        elif not text[0].isdigit():  # a number may continue a name, but not start one
            runs.append((1, *word.span()))
    if runs:
        return max(runs)[1:]
    content = [word for word in words if word[0].lower() not in _NOT_NAMES]
    return (content or words)[-1].span() if words else (0, len(prompt))
