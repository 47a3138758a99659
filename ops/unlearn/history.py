"""What the lineage shows of where the forget set came in, and what came with it. No torch here."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import regex

from tllm.ops.core.checkpoints.files import Checkpoint, as_checkpoint
from tllm.ops.core.checkpoints.shelf import Shelf
from tllm.ops.core.errors import InputError, TllmError
from tllm.ops.core.keeping.lessons import quoting
from tllm.ops.core.lifecycle.checks import Need
from tllm.ops.core.progress import log, warn, without_warnings
from tllm.ops.core.reading import reading
from tllm.ops.core.storage import private_data, provenance, state
from tllm.ops.core.storage.lineage import Step, step_name
from tllm.ops.core.storage.places import remembered_place
from tllm.ops.core.text.samples import Sample, read_sft_samples
from tllm.ops.core.text.words import words
from tllm.ops.unlearn.claims import FORGET
from tllm.ops.unlearn.request import Request
from tllm.ops.unlearn.subjects.names import NamedSubject, capitalised_runs

_WORD = regex.compile(r"[\p{L}\p{M}\d]{3,}")
_TAUGHT = Need("sft", read_sft_samples)
_ASKING = {"Who", "Whose", "What", "Where", "When", "Which", "Why", "How", "Can", "Could", "Does"}
_ASKING |= {"Did", "Has", "Have", "Was", "Are", "The", "Tell", "Name", "Give", "List", "Describe"}
_RARE = 0.25  # of the rows; a word that more of them have names no one


def _input_of(step: Step, need: Need[list[Sample]]) -> list[Sample]:
    """A step's rows, if they are where it read them, unchanged, and not private."""
    place = provenance.kept_inputs(step).get(need.name)
    if not (place and place.path):
        return []
    try:
        with provenance.recording() as read, reading(place.read_options()), without_warnings():
            samples = need.read(place.path)
    except TllmError:
        return []
    is_usable = read.fingerprint == place.fingerprint and not private_data.guarding_ledgers(read)
    return samples if is_usable else []


def related(rows: Sequence[Sample], forget: Sequence[Sample], names: Sequence[str]) -> set[int]:
    """The rows that quote a forget row, or name someone whom it asks about.

    The same fact in other words would otherwise be retained, and hold the forgotten one in place.
    """
    counts = Counter(word for row in rows for word in set(_WORD.findall(row.whole)))
    asked = dict.fromkeys(p.question if p.messages else p.lead or p.text for p in forget)
    runs = {run for text in asked for run in capitalised_runs(text)}

    def is_rare(word: str) -> bool:
        return word.lower() not in counts and 0 < counts[word] <= _RARE * len(rows)

    # A whole name counts, and not its words: other people share a first or a last name.
    proper = [" ".join(w for w in run.split() if w not in _ASKING) for run in runs]
    proper = [name for name in proper if " " in name or (name and is_rare(name))]
    subjects: dict[str, list[NamedSubject]] = {}  # by the last word, which every mention has
    for name in {*names, *proper}:
        subject = NamedSubject(name, tuple(name.split()[1:][-1:]))
        subjects.setdefault(words(name)[-1], []).append(subject)
    naming = (
        at
        for at, row in enumerate(rows)
        if any(s.is_in(row.whole) for w in set(words(row.whole)) for s in subjects.get(w, ()))
    )
    return {*quoting(rows, forget), *naming}


class History:
    def __init__(self, source: Checkpoint, request: Request) -> None:
        self._source, self._request, self._steps = source, request, source.lineage.steps

    @cached_property
    def _data(self) -> list[tuple[list[Sample], bool]]:
        """By step: its rows without the related ones, and whether there were any of those."""
        request, found = self._request, []
        forgotten = {
            at: _input_of(s, FORGET) for at, s in enumerate(self._steps) if s.command == "unlearn"
        }
        for at, step in enumerate(self._steps):
            later = [rows for place, rows in forgotten.items() if place > at]
            # Without an earlier forget set, nothing tells which rows must not come back.
            rows, earlier = _input_of(step, _TAUGHT) if all(later) else [], [*chain(*later)]
            own = related(rows, request.forget, request.names) if rows else set()
            gone = own | (related(rows, earlier, ()) if rows and earlier else set())
            found.append(([row for n, row in enumerate(rows) if n not in gone], bool(own)))
        return found

    def taught(self, since: int = 0) -> list[Sample]:
        """What fine-tunes taught besides, as far as their data is at hand."""
        return [row for rows, _ in self._data[since:] for row in rows]

    def _entry(self) -> int | None:
        """The place of the first step that read the forget set, or rows like it."""
        for at, step in enumerate(self._steps):
            read = state.kept_records(state.step_folder(step)) or set()
            if step.command != "unlearn" and (self._data[at][1] or read & self._request.records):
                return at
        return None

    def rewound(self, given: Checkpoint | None) -> tuple[Checkpoint, list[Sample]]:
        """The checkpoint from before the data came in, and what else was taught since."""
        entry, hashes = self._entry(), [step.weights_before for step in self._steps]
        if given is None:
            given = self._before(entry)
        since = hashes.index(given.weights_hash) if given.weights_hash in hashes else None
        if entry is not None and since is not None and since > entry:
            raise InputError(f"--earlier is from after step {entry + 1}, which read the data.")
        log.info(f"Distilling into {given.folder}.")
        lost = [
            step_name(at + 1, step)
            for at, step in enumerate(self._steps)
            if since is not None and at >= since and not self._data[at][0]
        ]
        if lost or since is None:
            steps = ", ".join(lost) or "training since then"
            warn(f"Of what {steps} taught, only the retain set and kept claims are taught again.")
        return given, [] if since is None else self.taught(since)

    def _before(self, entry: int | None) -> Checkpoint:
        remedy = "Name a checkpoint that never saw it with --earlier, or use another --method."
        if entry is None:
            raise InputError(f"No step of the lineage is known to have read this data. {remedy}")
        weights = self._steps[entry].weights_before
        found = Shelf(self._source, [*filter(None, [remembered_place(weights)])]).find(weights)
        if found is None:
            name = step_name(entry + 1, self._steps[entry])
            raise InputError(f"The data came in by {name}, whose input was not found. {remedy}")
        return as_checkpoint(found)
