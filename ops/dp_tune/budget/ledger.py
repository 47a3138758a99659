"""Every noisy step ever taken on a data set. It lives outside checkpoints, so none refunds it."""

import json
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from tllm.ops.core.errors import InputError
from tllm.ops.core.storage.lineage import Stored, check_version
from tllm.ops.core.storage.private_data import LEDGER_SUFFIX
from tllm.ops.core.storage.publishing import replace_file, take_lock
from tllm.ops.dp_tune.budget.accounting import Charge, merged

LEDGER_VERSION = 1
_KIND = "tllm privacy ledger"


class Header(Stored):
    kind: Literal["tllm privacy ledger"]
    format_version: int
    id: str  # random: it tells a lineage which steps drew on the same data
    unit: str


class LedgerEntry(Stored):
    """One step."""

    run: str  # a digest of public settings, by which --resume finds its noise multiplier
    sample_rate: float = Field(gt=0, le=1)
    noise_multiplier: float = Field(gt=0, allow_inf_nan=False)
    private: bool
    user_field: str | None = None
    ledger: str | None = None  # the id of the one that was first charged, if it is another

    @classmethod
    def of(cls, charge: Charge, ledger: str) -> "LedgerEntry":
        """A step that only a privacy statement tells of."""
        rate, noise = charge.sample_rate, charge.noise_multiplier
        return cls(run="", sample_rate=rate, noise_multiplier=noise, private=True, ledger=ledger)


@dataclass
class Ledger:
    path: Path
    header: Header
    entries: list[LedgerEntry] = field(default_factory=list)
    _whole_bytes: int = 0  # anything after these is a line that a kill cut short
    _unwritten: int = 0  # of the last entries
    copy: "Ledger | None" = None  # it is charged too

    @property
    def charges(self) -> list[Charge]:
        return merged([Charge(e.sample_rate, e.noise_multiplier, 1) for e in self.entries])

    @property
    def charges_by_ledger(self) -> dict[str, list[Charge]]:
        found: dict[str, list[Charge]] = {self.header.id: []}
        for entry in self.entries:
            charge = Charge(entry.sample_rate, entry.noise_multiplier, 1)
            found.setdefault(entry.ledger or self.header.id, []).append(charge)
        return {name: merged(charges) for name, charges in found.items()}

    def absorb(self, entries: Iterable[LedgerEntry], ledger_id: str) -> int:
        """Add the steps of that ledger which this one lacks, and count them."""
        own, count = self.header.id, len(self.entries)
        held = Counter((e.ledger or own, e.sample_rate, e.noise_multiplier) for e in self.entries)
        for entry in entries:
            origin = entry.ledger or ledger_id
            held[key := (origin, entry.sample_rate, entry.noise_multiplier)] -= 1
            if held[key] < 0:
                named = {"ledger": None if origin == own else origin}
                self.entries.append(entry.model_copy(update=named))
        self._unwritten += len(self.entries) - count
        return len(self.entries) - count

    def charge(self, entry: LedgerEntry) -> None:
        """On disk before this returns, so call it before the step's result exists."""
        if self.copy:
            self.copy.charge(entry)
        if not self._whole_bytes:
            replace_file(self.path, header := self.header.model_dump_json().encode())
            self._whole_bytes = len(header)
        new = [*self.entries[len(self.entries) - self._unwritten :], entry]
        line = b"".join(b"\n" + e.model_dump_json(exclude_none=True).encode() for e in new)
        with self.path.open("r+b") as file:
            file.truncate(self._whole_bytes)
            file.seek(self._whole_bytes)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._whole_bytes, self._unwritten = self._whole_bytes + len(line), 0
        self.entries.append(entry)


def default_place(data: object) -> Path | None:
    """Beside the data, so that every run on one file shares it."""
    if not isinstance(data, str | os.PathLike) or not Path(data).expanduser().exists():
        return None
    path = Path(data).expanduser().resolve()
    regular = path.is_file() or path.is_dir()
    return path.with_name(path.name + LEDGER_SUFFIX) if regular else None


def read_ledger(path: Path, unit: str | None = None) -> Ledger:
    """An empty one, if there is no file and a `unit` to start one with."""
    if unit and not path.exists():
        fresh = {"kind": _KIND, "format_version": LEDGER_VERSION, "id": uuid.uuid4().hex}
        return Ledger(path, Header.model_validate(fresh | {"unit": unit}))
    try:
        content = path.read_bytes().rstrip()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check --ledger.") from error
    first, *lines = content.split(b"\n")
    try:
        stated = dict(json.loads(first))
        if stated.get("kind") == _KIND:
            check_version(stated, path, LEDGER_VERSION)
        ledger = Ledger(path, Header.model_validate(stated), [], len(content))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{path} is not a privacy ledger. Restore it, or name another.") from None
    for number, line in enumerate(lines, 2):
        try:
            ledger.entries.append(LedgerEntry.model_validate_json(line))
        except ValidationError:
            # A step begins only once its line is whole, so half a last line cost nothing.
            if number <= len(lines) or b"}" in line:
                raise InputError(f"{path}:{number}: the ledger is damaged. Restore it.") from None
            ledger._whole_bytes -= len(line) + 1
    return ledger


@contextmanager
def locked(path: Path, name: object) -> Iterator[None]:
    """One run at a time, or two could each spend what is left. The lock file stays."""
    try:
        lock = take_lock(Path(f"{path}.lock"), f"Another run is drawing on {name}. Wait for it.")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give --ledger a writable place.") from error
    try:
        yield
    finally:
        lock.release()
