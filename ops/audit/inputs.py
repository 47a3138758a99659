"""`--with NAME=PATH`: the data and keys that a checkpoint must not carry. No torch here."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tllm.ops.align.noise.items import read_items
from tllm.ops.audit.claims import FINGERPRINT, KEYS, NEEDS, WATERMARK, Entry
from tllm.ops.core.data.records import read_texts
from tllm.ops.core.errors import InputError, TllmError, first_line, suggestion
from tllm.ops.core.progress import warn
from tllm.ops.core.reading import ReadOptions, read_options, reading
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.lineage import Claim, Step
from tllm.ops.core.storage.provenance import Input, kept_inputs, recording
from tllm.ops.core.text.samples import read_samples, read_sft_samples
from tllm.ops.fingerprint.key import FingerprintKey
from tllm.ops.watermark.key import WatermarkKey

_KEYS = (*KEYS, "key")
_NAMES = (*NEEDS.values(), "key")
_READERS: dict[str, Callable[[Place], Any]] = {"noise": read_items, "text": read_texts}
_READERS |= dict.fromkeys(["sft", "sft-eval", "retain"], read_sft_samples)


def _fingerprint(place: Place, steps: Sequence[Step]) -> Entry:
    """Making a fingerprint changes no weight, so the key brings the claim."""
    key, arrays = FingerprintKey.read(place)
    hashes = [*(step.weights_before for step in steps[:1]), *(s.weights_after for s in steps)]
    number = hashes.index(key.weights) if key.weights in hashes else 0
    entry = Entry(number, None, Claim(check=FINGERPRINT, value=0, tolerance=0), {}, (key, arrays))
    entry.traceable = key.weights in hashes
    if key.model_kind != "causal":
        entry.skip("it is a classifier's key: run `tllm fingerprint verify`")
    return entry


def _give_watermark(place: Place, entries: Sequence[Entry]) -> None:
    key = WatermarkKey.read(place)[0]
    marks = [entry for entry in entries if entry.claim.check == WATERMARK]
    if not (own := [entry for entry in marks if entry.claim.parameters.get("key_id") == key.id]):
        raise InputError(
            f"--with: no step was marked with the key {place}. To test for it anyway, run "
            "`tllm watermark verify`."
        )
    for entry in own:
        entry.given = key


def _read(name: str, place: Place, remembered: Input | None) -> tuple[Any, str]:
    """The data, and its fingerprint. It is read as its step read it, unless the user says how."""
    options = read_options()
    if remembered and options == ReadOptions():
        options = remembered.read_options()
    with recording() as found, reading(options):
        return _READERS.get(name, read_samples)(place), found.fingerprint


def _remembered(entry: Entry) -> Input | None:
    return kept_inputs(entry.step).get(entry.need) if entry.step and entry.need else None


def _hand(entry: Entry, content: Any, fingerprint: str, place: Place) -> None:
    remembered = _remembered(entry)
    if remembered and remembered.fingerprint != fingerprint:
        entry.skip(f"this is not the data of step {entry.number}: it has other records")
        warn(f"{place} is not the {entry.need} data that step {entry.number} read.")
    else:
        entry.given, entry.verified = content, remembered is not None


def _find(entry: Entry, entries: Sequence[Entry]) -> None:
    """Look where the step found it, if it ran on this machine."""
    remembered = _remembered(entry)
    if not (entry.need and remembered and remembered.path):
        return
    try:
        if entry.need == "watermark":
            _give_watermark(remembered.path, entries)
        elif (found := _read(entry.need, remembered.path, remembered))[1] == remembered.fingerprint:
            for other in entries:
                if other.number == entry.number and other.need == entry.need:
                    other.given = found[0]
        else:
            warn(f"{remembered.path} has changed since step {entry.number} read it.")
    except TllmError as error:
        warn(f"Step {entry.number}'s {entry.need} is not where it was. {first_line(error)}")


def _give_data(label: str, place: Place, entries: Sequence[Entry]) -> None:
    name, _, number = label.partition("@")
    wanting = [e for e in entries if e.need == name and number in {"", str(e.number)}]
    if len({e.number for e in wanting}) > 1 and name != "text":
        raise InputError(
            f"--with {name}: steps {' and '.join(str(e.number) for e in wanting)} each have their "
            f"own. Say which, as in --with {name}@{wanting[0].number}={place}."
        )
    content, fingerprint = _read(name, place, next(map(_remembered, wanting), None))
    if not wanting:
        warn(f"No claim needs --with {label}, so it was not used.")
    for entry in (entry for entry in wanting if entry.given is None and entry.status is None):
        _hand(entry, content, fingerprint, place)


def supply(entries: list[Entry], steps: Sequence[Step], given: Mapping[str, Place]) -> None:
    """Hand each claim what it needs, or say what is lacking. A name for one step wins."""
    for label, place in sorted(given.items(), key=lambda pair: "@" not in pair[0]):
        if (name := label.partition("@")[0]) not in _NAMES:
            raise InputError(f"--with {label}: unknown name. {suggestion(name, _NAMES)}")
        if name not in _KEYS:
            _give_data(label, place, entries)
        elif name == "fingerprint" or (
            name == "key" and FingerprintKey.is_one(Path(place).expanduser())
        ):
            entries.append(_fingerprint(place, steps))
        else:
            _give_watermark(place, entries)
    for entry in entries:
        if entry.given is None and entry.status is None:
            _find(entry, entries)
        if entry.need and entry.given is None and entry.status is None:
            shared = len({other.number for other in entries if other.need == entry.need}) > 1
            label = entry.need + f"@{entry.number}" * shared
            entry.skip(f"needs --with {label}={'KEY' if entry.need in _KEYS else 'DATA'}")
