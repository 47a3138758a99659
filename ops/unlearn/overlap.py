"""Text that is in both the forget and the retain set, and so is pulled both ways."""

from collections.abc import Sequence

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import warn
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.words import words

_RUN = 8  # words
_OVERLAPPING = 0.5  # the share of a row's runs from which it counts


def _runs(sample: Sample) -> set[int]:
    """Hashes of its runs of words. A short reply, such as "Yes", counts with its question."""
    found = words(sample.answer)
    if sample.messages and len(found) < _RUN:
        found = words(sample.question) + found
    return {hash(tuple(found[at : at + _RUN])) for at in range(max(len(found) - _RUN, 0) + 1)}


def check_overlap(forget: Sequence[Sample], retain: Sequence[Sample]) -> float:
    """Warn of forget rows that the retain set mostly repeats, and return their share."""
    # Only the smaller set's runs are held all at once.
    sizes = [sum(len(sample.answer) for sample in rows) for rows in (forget, retain)]
    wanted = set().union(*map(_runs, forget)) if sizes[0] < sizes[1] else None
    kept = {
        run: sample.where
        for sample in reversed(retain)
        for run in _runs(sample)
        if wanted is None or run in wanted
    }
    clashes, whole = [], 0
    for sample in forget:
        runs = _runs(sample)
        shared = sorted(kept[run] for run in runs if run in kept)
        whole += len(shared) == len(runs)
        if len(shared) >= _OVERLAPPING * len(runs):
            clashes.append(f"{sample.where} = {shared[0]}")
    places = "; ".join(clashes[:5]) + ("; ..." if len(clashes) > 5 else "")
    if whole == len(forget):
        raise InputError(f"All of --forget is in --retain too ({places}). Take it out of --retain.")
    if clashes:
        warn(
            f"{len(clashes)} of {len(forget)} forget rows are mostly in the retain set too, "
            f"which will hold them in the model: {places}"
        )
    return len(clashes) / len(forget)
