"""Rounding harms any model, so a step is not blamed for what it does to the starting model."""

from collections.abc import Sequence
from dataclasses import replace

from tllm.ops.audit.measuring import Measurer
from tllm.ops.audit.stages import Rounding, Stage
from tllm.ops.core.checkpoints.shelf import Shelf
from tllm.ops.core.lifecycle.checks import CHECKS, Measured
from tllm.ops.core.lifecycle.entries import Entry


def _remark(entry: Entry, text: str) -> None:
    entry.note = "; ".join(filter(None, [entry.note, text]))


def _correct(entry: Entry, now: Measured, exact: float, rounded: float) -> None:
    """The control went from `exact` to `rounded`. It excuses harm, and never adds or gives more."""
    if CHECKS[entry.claim.check].control == "difference":
        value = now.value + exact - rounded
    else:
        value = now.value * exact / rounded if rounded else now.value
    low, high = sorted([now.value, entry.claim.value])
    corrected = replace(now, value=min(max(value, low), high))
    entry.record(replace(corrected, note="") if entry.holds(corrected) else corrected)
    control = f"the control goes from {exact:.3g} to {rounded:.3g} when rounded alike"
    _remark(entry, f"{now.value:.3g} as measured, and {control}")


def _compare(
    found: dict[Entry, Measured], start: Stage, rounding: Rounding, shelf: Shelf, measure: Measurer
) -> None:
    """For claims of the step that began with `start`."""
    if (source := shelf.find(start.weights)) is None:
        for entry in found:
            _remark(entry, "no control for rounding: add --search for its step's starting model")
        return
    source = replace(source, lineage=next(iter(found)).source.lineage)  # to leave out the same rows
    alike = replace(
        start, name=f"{start.name}, rounded alike", rounding=rounding, is_simulated=True
    )
    results = (measure(source, stage, list(found)) for stage in (start, alike))
    for (entry, now), exact, rounded in zip(found.items(), *results, strict=True):
        if isinstance(exact, Measured) and isinstance(rounded, Measured):
            _correct(entry, now, exact.value, rounded.value)
        else:
            cause = exact if isinstance(exact, str) else rounded
            _remark(entry, f"no control for rounding: {cause}")


def allow_for_rounding(
    broken: Sequence[Entry], stages: Sequence[Stage], shelf: Shelf, measure: Measurer
) -> None:
    """Judge again those claims that have a control, and that held before the rounding."""
    last, wanted = stages[-1], [e for e in broken if e.step and CHECKS[e.claim.check].control]
    if last.rounding is None or not wanted:
        return
    exact = next(stage for stage in reversed(stages) if stage.rounding is None)
    if unrounded := shelf.find(exact.weights):
        before = zip(wanted, measure(unrounded, exact, wanted), strict=True)
        wanted = [e for e, found in before if isinstance(found, Measured) and e.holds(found)]
    for at, stage in enumerate(stages):
        if stage.is_step and (own := [e for e in wanted if e.number == stage.number]):
            start = stages[at - 1]
            _compare({e: measure.known(last, e) for e in own}, start, last.rounding, shelf, measure)
    for entry in wanted:
        entry.trail[last.name] = entry.now or 0.0
