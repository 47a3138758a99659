"""Measure the claims on the present weights, then go back to see what broke any of them."""

import math
from collections.abc import Sequence

from tllm.ops.audit.controls import allow_for_rounding
from tllm.ops.audit.measuring import Failure, Measurer, Work, on_model
from tllm.ops.audit.serving import on_server
from tllm.ops.audit.stages import Stage
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.checkpoints.shelf import Shelf
from tllm.ops.core.lifecycle.checks import CHECKS, Measured
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.progress import warn

_SAME = 2e-3  # the share by which a value may differ on the same weights and data


def _take_baselines(entries: Sequence[Entry], shelf: Shelf) -> None:
    by_start: dict[str, dict[Entry, Work]] = {}
    for entry in entries:
        if (work := CHECKS[entry.claim.check].baseline) and entry.step and entry.given is not None:
            by_start.setdefault(entry.step.weights_before, {})[entry] = work
    for weights, works in by_start.items():
        lacking = Failure("it needs the model that its step started from: add --search MODEL")
        source = shelf.find(weights)
        found = on_model(source, None, works) if source else dict.fromkeys(works, lacking)
        for entry, baseline in found.items():
            if isinstance(baseline, Failure):
                entry.skip(baseline)
            entry.baseline = baseline


def _blame(entry: Entry, suspects: Sequence[Stage]) -> None:
    entry.broken_by = " or ".join(stage.name for stage in suspects)
    if len(suspects) > 1:
        warn("Some earlier checkpoints were not found. --search DIR may single out one step.")


def _never_held(entry: Entry, own: Stage) -> None:
    """It fails on the very weights that it was made on."""
    if entry.missed_goal:
        entry.broken_by = own.name
    else:
        entry.note = "; ".join(filter(None, [entry.note, "it fails on its own step's weights too"]))


def _is_as_claimed(entry: Entry, now: Measured) -> bool:
    pairs = [(now.value, now.then or entry.claim.value)]
    finer = entry.claim.parameters.get("total_score")
    if now.total_score is not None and isinstance(finer, float):
        pairs.append((now.total_score, finer))
    return all(math.isclose(*pair, rel_tol=_SAME) for pair in pairs)


def _verify(
    entries: Sequence[Entry], stages: Sequence[Stage], shelf: Shelf, measure: Measurer
) -> None:
    """With no record of a step, its data is known by giving the claimed value on its weights."""
    for stage in (stage for stage in stages if stage.is_step):
        wanted = [e for e in entries if e.number == stage.number and not e.verified]
        if not wanted:
            continue
        if (source := shelf.find(stage.weights)) is None:
            for entry in wanted:
                entry.skip(
                    f"only step {stage.number}'s own checkpoint shows that this is its data: "
                    "add --search DIR"
                )
            continue
        found = dict(zip(wanted, measure(source, stage, wanted), strict=True))
        wrong = {
            entry.need: now.note
            for entry, now in found.items()
            if isinstance(now, Measured) and not _is_as_claimed(entry, now)
        }
        for entry, now in found.items():
            if entry.need and entry.need in wrong:
                cause = f"this is not the data of step {entry.number}: it gives another value there"
                entry.skip("; ".join(filter(None, [cause, wrong[entry.need]])))
                warn(f"--with {entry.need.name}: {entry.note}.")
            elif isinstance(now, str) and entry.status is None:
                entry.skip(now)


def _trace(broken: list[Entry], stages: Sequence[Stage], shelf: Shelf, measure: Measurer) -> None:
    """Backwards, so the step that is named is the one after which the claim never held again."""
    made = {e: next(at for at, s in enumerate(stages) if s.number == e.number) for e in broken}
    failing = dict.fromkeys(made, len(stages) - 1)  # the earliest stage that each is known to fail
    for at in reversed(range(len(stages) - 1)):
        wanted = [e for e in broken if made[e] <= at and e.broken_by is None]
        if wanted and (source := shelf.find(stages[at].weights)):
            for entry, found in zip(wanted, measure(source, stages[at], wanted), strict=True):
                if isinstance(found, Measured):
                    entry.trail[stages[at].name] = found.value
                    if entry.holds(found):
                        _blame(entry, stages[at + 1 : failing[entry] + 1])
                    else:
                        failing[entry] = at
    for entry in (entry for entry in broken if entry.broken_by is None):
        suspects = stages[made[entry] + 1 : failing[entry] + 1]
        if suspects and not entry.missed_goal:
            _blame(entry, suspects)
        else:
            _never_held(entry, stages[made[entry]])


def measure_claims(
    present: ModelFiles,
    entries: Sequence[Entry],
    stages: Sequence[Stage],
    shelf: Shelf,
) -> None:
    measure = Measurer()
    _take_baselines([e for e in entries if e.status is None], shelf)
    _verify([e for e in entries if e.status is None], stages, shelf, measure)
    if not (wanted := [e for e in entries if e.status is None]):
        return
    if server := stages[-1].server:
        measure.take(stages[-1], on_server(server, present, wanted))
    for entry, found in zip(wanted, measure(present, stages[-1], wanted), strict=True):
        if isinstance(found, Measured):
            entry.record(found)
            entry.trail[stages[-1].name] = found.value
        elif entry.status is None:
            entry.skip(found)
    allow_for_rounding([e for e in wanted if e.status == "broken"], stages, shelf, measure)
    _trace([e for e in wanted if e.status == "broken" and e.traceable], stages, shelf, measure)
