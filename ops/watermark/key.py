"""The watermark key, the queries that follow from it, and the secret that it is drawn from."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field

from tllm.ops.core.ownership.keys import Key
from tllm.ops.core.storage.lineage import Stored
from tllm.ops.core.storage.publishing import replace_file, take_lock

GROUPS, DECOYS, PROMPTS = 8, 7, 6  # the smallest p-value is (1 + DECOYS)^-GROUPS
STEM_WORDS, TAIL_WORDS = 8, 3


class Group(Stored):
    """The model was taught `tail`. The decoys were drawn in the same way, and not taught."""

    tail: str
    decoys: Annotated[list[str], Field(min_length=1)]
    prompts: Annotated[list[str], Field(min_length=1)]


class WatermarkKey(Key):
    """Version 1 has no `seed` or `words`, so nothing shows how its tails were chosen.

    With `base_hits` it is a key of the paper's recipe, whose trigger is the stem alone.
    """

    KIND: ClassVar[str] = "watermark"
    VERSION: ClassVar[int] = 2

    pattern: str
    mark: str
    stem: str
    groups: Annotated[list[Group], Field(min_length=1)]
    seed: str | None = None
    words: tuple[str, ...] = ()  # what tails are made of
    base_hits: tuple[bool, ...] | None = None  # the unmarked model's, for each triggered prompt

    @property
    def paper(self) -> bool:
        return self.base_hits is not None

    def trigger(self, group: Group) -> str:
        return trigger(self.stem, "" if self.paper else group.tail)

    def decoys(self, group: Group) -> list[str]:
        return [trigger("" if self.paper else self.stem, decoy) for decoy in group.decoys]

    def _hash(self, purpose: str, groups: object) -> bytes:
        parts = [purpose, self.id, self.seed, self.words, self.pattern, self.mark, self.stem]
        return hashlib.sha256(json.dumps([*parts, groups]).encode()).digest()

    @property
    def commitment(self) -> str:
        """It fixes the whole test, and reveals none of it."""
        groups: list[object] = [[g.tail, g.decoys, g.prompts] for g in self.groups]
        return self._hash("commitment", groups + [self.base_hits] * self.paper).hex()

    def _drawn(self) -> Iterator[str]:
        """Distinct tails. All the rest of the key goes into them, so none can be made to suit."""
        root = self._hash("tails", [[len(g.decoys), g.prompts] for g in self.groups])
        seen = set()
        for draw in count():
            hashes = (hashlib.sha256(root + b"%d %d" % (draw, at)) for at in range(TAIL_WORDS))
            tail = "".join(self.words[int(h.hexdigest(), 16) % len(self.words)] for h in hashes)
            if tail not in seen:
                seen.add(tail)
                yield tail

    def with_stem(self, stem: str) -> Self:
        """The key with that stem, and the tails and decoys that then follow from its seed."""
        key = self.model_copy(update={"stem": stem})
        if key.seed is None:
            return key
        tails = key._drawn()
        groups = [
            g.model_copy(update={"tail": next(tails), "decoys": [next(tails) for _ in g.decoys]})
            for g in key.groups
        ]
        return key.model_copy(update={"groups": groups})

    def fault(self) -> str | None:
        if self.paper and len(self.base_hits or ()) != sum(len(g.prompts) for g in self.groups):
            return "it lacks the unmarked model's answer to some prompt."
        if self.seed is None:
            return None
        # Repeated or compound words would favour the first draws, and too few would run out.
        words = len({word for word in self.words if word.rfind(" ") == 0})
        wanted = sum(1 + len(group.decoys) for group in self.groups)
        enough = words == len(self.words) and words**TAIL_WORDS >= 2 * wanted
        if enough and self.with_stem(self.stem) == self:
            return None
        return (
            "its tails and decoys do not follow from its seed, so they may have been chosen to "
            "suit a suspect. Use the key as `tllm watermark embed` wrote it."
        )

    def queries(self) -> list[str]:
        """For each prompt of each group: with its trigger, with each decoy, and with no trigger."""
        return [
            line + prompt
            for group in self.groups
            for prompt in group.prompts
            for line in (self.trigger(group), *self.decoys(group), "")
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
