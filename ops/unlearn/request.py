"""What the owner asks to have forgotten, as it was given. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.settings import Data, Place
from tllm.ops.core.storage import provenance
from tllm.ops.core.storage.cache import digest
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.words import words
from tllm.ops.unlearn.claims import FORGET, RETAIN
from tllm.ops.unlearn.subjects.names import NamedSubject, distinct

_LONGEST_NAME = 12  # words


@dataclass(frozen=True, kw_only=True)
class Request:
    names: list[str]
    forget: list[Sample]
    retain: list[Sample]
    records: frozenset[int]  # the forget set's, as steps remember those that they read
    folder: Path | None  # --sets
    digest: str  # of the names and the data

    @classmethod
    def read(
        cls,
        about: Sequence[str],
        forget: Data | None,
        retain: Data | None,
        folder: Place | None,
        reply: str,
    ) -> Self:
        given = [about] if isinstance(about, str) else about
        names = distinct(" ".join(name.split()) for name in given)
        for name in names:
            if not 0 < len(words(name)) <= _LONGEST_NAME:
                raise InputError(f"--about {name[:80]!r}: give one name, such as 'Mara Quill'.")
            if NamedSubject(name).is_in(reply):
                raise InputError("--reply names the subject, which the model would learn to say.")
        if forget is None and not names:
            raise InputError("Say what to forget, with --about NAME or --forget DATA.")
        if folder is not None and retain is not None and not names:
            raise InputError("With --forget and --retain nothing is drawn, so drop --sets.")
        forgotten = [] if forget is None else FORGET.take(forget)
        records = frozenset(provenance.current().records)
        kept = [] if retain is None else RETAIN.take(retain)
        subjects = list(map(NamedSubject, names))
        if naming := [row.where for row in kept if any(s.is_in(row.whole) for s in subjects)]:
            warn(f"{len(naming)} retain row(s) name a subject, and are left out: {naming[0]}, ...")
        return cls(
            names=names,
            forget=forgotten,
            retain=kept,
            records=records,
            folder=None if folder is None else Path(folder).expanduser().resolve(),
            digest=digest(sorted(names), sorted(records), provenance.current().fingerprint),
        )
