"""`--with NAME=PATH`: the data and keys that a checkpoint must not carry. No torch here."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tllm.ops.align.noise.items import read_items
from tllm.ops.audit.claims import FINGERPRINT, NEEDS, WATERMARK, Entry
from tllm.ops.core.errors import InputError, suggestion
from tllm.ops.core.lineage import Claim, Step
from tllm.ops.core.outputs import Place
from tllm.ops.core.passages import read_passages
from tllm.ops.core.progress import warn
from tllm.ops.core.records import read_texts
from tllm.ops.fingerprint.key import FingerprintKey
from tllm.ops.watermark.key import WatermarkKey

_KEYS = ("watermark", "fingerprint", "key")
_NAMES = (*NEEDS.values(), "key")
_READERS: dict[str, Callable[[Place], Any]] = {"noise": read_items, "text": read_texts}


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


def _give_data(label: str, place: Place, entries: Sequence[Entry]) -> None:
    name, _, number = label.partition("@")
    wanting = [e for e in entries if e.need == name and number in {"", str(e.number)}]
    if len(wanting) > 1 and name != "text":
        raise InputError(
            f"--with {name}: steps {' and '.join(str(e.number) for e in wanting)} each have their "
            f"own. Say which, as in --with {name}@{wanting[0].number}={place}."
        )
    content = _READERS.get(name, read_passages)(place)
    if not wanting:
        warn(f"No claim needs --with {label}, so it was not used.")
    for entry in wanting:
        entry.given = content


def supply(entries: list[Entry], steps: Sequence[Step], given: Mapping[str, Place]) -> None:
    """Hand each claim what it needs, or say what is lacking. A name for one step wins."""
    for label, place in sorted(given.items(), key=lambda pair: "@" in pair[0]):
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
        if entry.need and entry.given is None and entry.status is None:
            shared = sum(other.need == entry.need for other in entries) > 1
            label = entry.need + f"@{entry.number}" * shared
            entry.skip(f"needs --with {label}={'KEY' if entry.need in _KEYS else 'DATA'}")
