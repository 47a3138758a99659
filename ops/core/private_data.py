"""Which files `dp-tune` has read, so that a later use of one without privacy is noticed.

A lineage gets only the ledger's random id. What links it to the data stays on this machine.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tllm.ops.core.cache import cache_folder, digest
from tllm.ops.core.outputs import existing
from tllm.ops.core.progress import warn
from tllm.ops.core.publishing import replace_file

LEDGER_SUFFIX = ".ledger"


def _index() -> Path:
    return cache_folder() / "private-data"


def _files(inputs: Iterable[object]) -> Iterator[Path]:
    """Pipes are left out, since reading one would empty it. So are models."""
    for path in map(Path.resolve, existing(inputs)):
        if path.is_file():
            yield path
        elif path.is_dir() and not any(path.glob("*.safetensors")):
            yield from (inside for inside in sorted(path.rglob("*")) if inside.is_file())


def _entry(file: Path) -> Path:
    with file.open("rb") as content:
        return _index() / digest(hashlib.file_digest(content, "sha256").hexdigest())


def _listed(entry: Path) -> set[str]:
    return set(entry.read_text().split()) if entry.exists() else set()


def remember_private(data: object, ledger_id: str) -> None:
    try:
        _index().mkdir(parents=True, exist_ok=True, mode=0o700)
        for entry in (_entry(file) for file in _files([data]) if file.stat().st_size):
            replace_file(entry, " ".join(_listed(entry) | {ledger_id}).encode(), private=True)
    except OSError:
        warn(f"Could not write in {_index()}, so a copy of this data will not be recognised.")


def bypassed_ledgers(inputs: Iterable[object]) -> list[str]:
    """The ids of the ledgers that guard these inputs, for a command that charges none."""
    found: set[str] = set()
    for path in map(Path.resolve, existing(inputs)):
        own: set[str] = set()
        with (
            suppress(OSError, ValueError, KeyError, TypeError),
            Path(f"{path}{LEDGER_SUFFIX}").open("rb") as ledger,
        ):
            own.add(str(json.loads(ledger.readline(4096))["id"]))
        for file in _files([path] * _index().exists()):
            with suppress(OSError, ValueError):
                own |= _listed(_entry(file))
        if own:
            warn(f"{path} has a privacy ledger, and this command reads it without privacy.")
        found |= own
    return sorted(found)
