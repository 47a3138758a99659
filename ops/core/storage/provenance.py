"""Which records an operation reads, known by their words whatever file or format they came in."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize

from tllm.ops.core.reading import ReadOptions, read_options
from tllm.ops.core.storage import state
from tllm.ops.core.storage.cache import digest
from tllm.ops.core.storage.lineage import Step, read_json

S = TypeVar("S")
T = TypeVar("T")

_INPUTS = "inputs.json"
_TEXTS = ("text", "sentence", "with", "without")
_PROMPTS = ("prompt", "question", "q")
_CONTEXTS = ("input", "context")
_REPLIES = ("response", "answer", "completion", "output", "target", "chosen", "rejected", "a")
_LISTS = ("messages", "conversations", "conversation")
_SPEAKER = re.compile(r"\n\n(?:Human|Assistant):")
_LINE_WORDS = 6  # a shorter line of a document could be anybody's


@dataclass(frozen=True)
class Input:
    """Where a claim's data or key was, and what tells that data from any other."""

    path: str | None
    fingerprint: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # those that turned it into rows

    def read_options(self) -> ReadOptions:
        return ReadOptions(**self.options)


def _now() -> str:
    return datetime.now().isoformat(timespec="seconds")


@dataclass
class Provenance:
    records: set[int] = field(default_factory=set)
    parts: set[int] = field(default_factory=set)  # lines and exchanges, which may be records too
    sources: set[str] = field(default_factory=set)
    inputs: dict[str, Input] = field(default_factory=dict)  # by the name that --with uses
    started: str = field(default_factory=_now)

    @property
    def read(self) -> set[int]:
        return self.records | self.parts

    @property
    def fingerprint(self) -> str:
        return digest(sorted(self.records))


_current: ContextVar[Provenance | None] = ContextVar("provenance", default=None)


@contextmanager
def recording() -> Iterator[Provenance]:
    """Note what the block reads. An enclosing block does not get it."""
    token = _current.set(found := Provenance())
    try:
        yield found
    finally:
        _current.reset(token)


def current() -> Provenance:
    found = _current.get()
    assert found is not None, "an operation that writes a step must run under recording()"
    return found


def run_date() -> str:
    """What a chat template takes for now. It must not change while a run lasts."""
    found = _current.get()
    return read_options().date or (found.started if found else _now())


def keep_run_date(out: Path, *, resume: bool) -> None:
    """Call it before any text is worded. A run that is resumed gets its first date back."""
    path, found = state.entry("runs", str(out)), _current.get()
    if found and resume and path.exists():
        found.started = path.read_text()
    elif found:
        state.keep(path, found.started.encode())


def forget_run_date(out: Path) -> None:
    state.entry("runs", str(out)).unlink(missing_ok=True)


def _turns(value: Any) -> list[str]:
    """A field's text, or its messages' apart from the system's, which many records share."""
    if isinstance(value, str) and value.lstrip().startswith("[{"):  # a table's cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return [value]
    if isinstance(value, list):
        return [text for item in value for text in _turns(item)]
    if isinstance(value, Mapping):
        own = {str(key).lower(): item for key, item in value.items()}
        is_system = str(own.get("role", own.get("from"))).lower() in {"system", "developer"}
        return [] if is_system else _turns(own.get("content", own.get("value", own.get("text"))))
    texts = [] if value is None else _SPEAKER.split(str(value))
    return [text for text in texts if text and not text.isspace()]


def _digest(*texts: str) -> int:
    """Case, spacing, punctuation and the division into fields make no other record."""
    text = normalize("NFKC", " ".join(texts)).casefold()
    content = (" ".join(re.findall(r"\w+", text)) or text).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _contents(fields: Mapping[str, Any]) -> list[list[str]]:
    def filled(names: Iterable[str]) -> list[list[str]]:
        return [turns for name in names if name in fields and (turns := _turns(fields[name]))]

    parts = (["history"], ["instruction"], _PROMPTS, _CONTEXTS)
    prompt = [text for names in parts for turns in filled(names)[:1] for text in turns]
    replies = filled((*_REPLIES, "text") if "finish" in fields else _REPLIES)
    exchanges = [prompt + reply for reply in replies] or [prompt] * bool(prompt)
    return [*exchanges, *filled((*_TEXTS, *_LISTS))]


def record_digests(fields: Mapping[str, Any]) -> frozenset[int]:
    """One for each text or exchange in a record. Ids, labels and users are left out."""
    return frozenset(_digest(*texts) for texts in _contents(fields))


def note_record(source: str, fields: Mapping[str, Any]) -> None:
    if (found := _current.get()) is None:
        return
    found.sources.add(source)
    for texts in _contents(fields):
        found.records.add(_digest(*texts))
        if len(texts) > 2:
            found.parts.update(_digest(*pair) for pair in pairwise(texts))
        elif len(texts) == 1 and "\n" in texts[0]:
            pieces = {*texts[0].split("\n"), *texts[0].split("\n\n")}
            found.parts.update(_digest(p) for p in pieces if len(p.split()) >= _LINE_WORDS)


def note_input(name: str, source: object, fingerprint: str | None = None) -> None:
    """Remember where `--with NAME` is to be found, unless it was piped in or in memory."""
    path = None
    if isinstance(source, str) and source.startswith("hf://"):
        path = source
    elif isinstance(source, str | os.PathLike) and source != "-":
        place = Path(source).expanduser().resolve()
        path = None if place.is_relative_to("/proc") or place.is_relative_to("/dev") else str(place)
    names = ("columns", "ignored", "encoding", "format")
    options = {name: getattr(read_options(), name) for name in names}
    current().inputs[name] = Input(path, fingerprint, options)


def read_input(name: str, source: S, reader: Callable[[S], T]) -> T:
    """Read data that an audit will want again as `--with NAME`."""
    with recording() as own:
        content = reader(source)
    found = current()
    found.records |= own.records
    found.parts |= own.parts
    found.sources |= own.sources
    note_input(name, source, own.fingerprint)
    return content


def inherit(folders: Iterable[Path]) -> None:
    """Learning from a teacher, an expert or a profile is as good as reading what made it."""
    for folder in folders:
        current().parts.update(state.kept_records(folder) or ())


def keep_provenance(step: Step) -> None:
    found, folder = current(), state.step_folder(step)
    inputs = {name: asdict(given) for name, given in found.inputs.items()}
    state.keep(folder / _INPUTS, json.dumps(inputs).encode())
    state.keep_records(folder, found.read)


def kept_inputs(step: Step) -> dict[str, Input]:
    """Empty if the step ran on another machine."""
    path = state.step_folder(step) / _INPUTS
    return {name: Input(**x) for name, x in read_json(path).items()} if path.exists() else {}
