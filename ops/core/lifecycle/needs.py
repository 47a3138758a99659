"""`--with NAME=PATH`: the data and keys that a checkpoint must not carry. No torch here."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tllm.ops.core.errors import InputError, TllmError, first_line, suggestion
from tllm.ops.core.lifecycle.checks import NEEDS, KeyNeed, Need
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.progress import warn, without_warnings
from tllm.ops.core.reading import ReadOptions, read_options, reading
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.storage.provenance import Input, Provenance, kept_inputs, recording

_ANY_KEY = "key"
_Read = tuple[Any, str | None, Provenance]  # the data, its fingerprint and its records
NewEntry = Callable[[Claim], Entry]


def _kind_of_key(place: Place) -> KeyNeed[Any]:
    """If it is none, any kind's reader says what is wrong with it."""
    kinds = [need for need in NEEDS.values() if isinstance(need, KeyNeed)]
    return next((kind for kind in kinds if kind.is_one(Path(place).expanduser())), kinds[0])


def _give_key(need: KeyNeed[Any], place: Place, entries: list[Entry], new: NewEntry) -> None:
    def bring(claim: Claim) -> Entry:
        entries.append(new(claim))
        return entries[-1]

    key, known = need.read(place), len(entries)
    for case in need.cases(key, place, [e for e in entries if e.need is need], bring):
        case.given = key
    for entry in entries[known:]:
        entry.prepare()


def _read(need: Need[Any], place: Place, remembered: Input | None) -> _Read:
    """It is read as its step read it, unless the user says how."""
    options = read_options()
    if remembered and options == ReadOptions():
        options = remembered.read_options()
    with recording() as found, reading(options):
        content = need.read(place)
    if need.fingerprint:
        return content, need.fingerprint(content), found
    return content, None if need.runs_code else found.fingerprint, found


def _remembered(entry: Entry) -> Input | None:
    return kept_inputs(entry.step).get(entry.need.name) if entry.step and entry.need else None


def _find(entry: Entry, need: Need[Any], entries: list[Entry], new: NewEntry) -> str | None:
    """Look where the step found it, if it ran on this machine. Says why that failed."""
    remembered = _remembered(entry)
    if need.runs_code or not (remembered and remembered.path):
        return None
    try:
        if isinstance(need, KeyNeed):
            _give_key(need, remembered.path, entries, new)
        elif (found := _read(need, remembered.path, remembered))[1] == remembered.fingerprint:
            for other in entries:
                if other.number == entry.number and other.need is need:
                    other.given, _, other.read = found
        else:
            return f"{remembered.path} has changed since step {entry.number} read it."
    except TllmError as error:
        return f"Step {entry.number}'s {need.name} is not where it was. {first_line(error)}"
    return None


def _give_data(need: Need[Any], label: str, place: Place, entries: Sequence[Entry]) -> None:
    name, _, number = label.partition("@")
    wanting = [e for e in entries if e.need is need and number in {"", str(e.number)}]
    if len({e.number for e in wanting}) > 1 and not need.shared:
        raise InputError(
            f"--with {name}: steps {' and '.join(str(e.number) for e in wanting)} each have their "
            f"own. Say which, as in --with {name}@{wanting[0].number}={place}."
        )
    content, fingerprint, read = _read(need, place, next(map(_remembered, wanting), None))
    if not wanting:
        warn(f"No claim needs --with {label}, so it was not used.")
    for entry in (entry for entry in wanting if entry.given is None and entry.status is None):
        remembered = _remembered(entry)
        if remembered and remembered.fingerprint != fingerprint:
            entry.skip(f"this is not the data of step {entry.number}: it has other records")
            warn(f"{place} is not the {name} data that step {entry.number} read.")
        else:
            entry.given, entry.verified, entry.read = content, remembered is not None, read


def supply(
    entries: list[Entry], given: Mapping[str, Place], new: NewEntry, *, quiet: bool = False
) -> None:
    """Hand each claim what it needs, or say what is lacking. A name for one step wins.

    `new` makes the entry for a claim that a key brings. With `quiet`, data that has moved gets
    only the claim's note.
    """
    for label, place in sorted(given.items(), key=lambda pair: "@" not in pair[0]):
        if (name := label.partition("@")[0]) not in (names := [*NEEDS, _ANY_KEY]):
            raise InputError(f"--with {label}: unknown name. {suggestion(name, names)}")
        wanted = NEEDS.get(name) or _kind_of_key(place)
        if isinstance(wanted, KeyNeed):
            _give_key(wanted, place, entries, new)
        else:
            _give_data(wanted, label, place, entries)
    for entry in entries:
        if not (need := entry.need) or entry.status or entry.given is not None:
            continue
        with without_warnings() if quiet else nullcontext():
            failure = _find(entry, need, entries, new)
        if failure and not quiet:
            warn(failure)
        if entry.given is None:
            several = len({other.number for other in entries if other.need is need}) > 1
            entry.skip(f"needs --with {need.name}{f'@{entry.number}' * several}={need.metavar}")
