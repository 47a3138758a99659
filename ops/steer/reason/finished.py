"""Finished answers on disk, so that --resume repeats none of them."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tllm.ops.core.progress import log, warn
from tllm.ops.core.storage.publishing import take_lock
from tllm.ops.steer.reason.rows import Row


class Finished:
    """Rows by key: a digest of the question and of all else that its answer depends on."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self._path, self._lock = path, threading.Lock()
        self._rows: dict[str, Row] = {}
        for line in path.read_bytes().splitlines() if resume and path.exists() else []:
            with suppress(ValueError, TypeError):  # a kill can leave half a line
                self._rows.update([json.loads(line)])
        if path.exists() and not resume:
            warn("This run was interrupted before. With --resume it would continue from there.")
        if resume and not self._rows:
            log.info("There is nothing to resume, so this run starts from the beginning.")

    @property
    def count(self) -> int:
        return len(self._rows)

    def get(self, key: str) -> Row | None:
        return self._rows.get(key)

    def keep(self, key: str, row: Row) -> None:
        with self._lock, open(self._path, "a", opener=_private) as file:
            file.write("\n" + json.dumps([key, row]))
            file.flush()
            os.fsync(file.fileno())
            self._rows[key] = row

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextmanager
def finished_answers(path: Path, *, resume: bool) -> Iterator[Finished]:
    """The file outlives a run that does not reach the end of the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    busy = "Another tllm is doing this run. Wait, or choose another --out."
    lock = take_lock(Path(f"{path}.lock"), busy)
    try:
        yield (kept := Finished(path, resume=resume))
        kept.discard()
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
