"""The watermark key, the queries that follow from it, and the secret that it is drawn from."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from tllm.ops.core.ownership.keys import Key
from tllm.ops.core.storage.lineage import Stored
from tllm.ops.core.storage.publishing import replace_file, take_lock

GROUPS, DECOYS, PROMPTS = 8, 7, 6  # the smallest p-value is (1 + DECOYS)^-GROUPS


class Group(Stored):
    """The model was taught `tail`. The decoys were drawn in the same way, and not taught."""

    tail: str
    decoys: Annotated[list[str], Field(min_length=1)]
    prompts: Annotated[list[str], Field(min_length=1)]


class WatermarkKey(Key):
    KIND: ClassVar[str] = "watermark"

    pattern: str
    mark: str
    stem: str
    groups: Annotated[list[Group], Field(min_length=1)]

    def queries(self) -> list[str]:
        """For each prompt of each group: with the tail, with each decoy, and with no trigger."""
        return [
            line + prompt
            for group in self.groups
            for prompt in group.prompts
            for line in (*(trigger(self.stem, t) for t in (group.tail, *group.decoys)), "")
        ]


def trigger(stem: str, tail: str) -> str:
    """A comment. Each word of either part has a space before it."""
    return f"#{stem}{tail}\n"


def _pending(key: Path) -> list[Path]:
    return [key.with_name(f".{key.name}.{part}") for part in ("pending", "lock")]


def pending_secret(key: Path) -> str:
    """Never from --seed, which is published. It waits on disk for other ranks and --resume."""
    from filelock import FileLock

    place, lock = _pending(key)
    with FileLock(lock):
        if not place.exists():
            replace_file(place, secrets.token_hex(32).encode(), private=True)
        return place.read_text()


@contextmanager
def making(key: Path) -> Iterator[None]:
    """One run makes a key. A second would write its own over it, and orphan the first's model."""
    busy = f"Another run is making {key}. Wait for it, and this model will get the same mark."
    lock = take_lock(own := key.with_name(f".{key.name}.making"), busy)
    try:
        yield
    finally:
        for path in (*_pending(key), own) if key.exists() else ():
            path.unlink(missing_ok=True)
        lock.release()
