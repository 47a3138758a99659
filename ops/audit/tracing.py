"""Measure the claims on the present weights, then go back to see what broke any of them."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tllm.ops.audit.stages import Shelf, Stage
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.lifecycle.checks import CHECKS, Case, Measured, SupersededError
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.models.compression import quantize
from tllm.ops.core.progress import log, warn
from tllm.ops.core.reading import ReadOptions, reading

# A lineage may come from a stranger, with any values in it.
_DAMAGE = (InputError, KeyError, TypeError, ValueError, IndexError, RecursionError)
_SAME = 2e-3  # the share by which a value may differ on the same weights and data
Work = Callable[[Any, Case], Any]


class _Failure(str):
    """Why a check gave no result."""


def _attempt(work: Work, model: Any, entry: Entry, source: ModelFiles) -> Any:
    wording = entry.step and entry.step.wording
    try:
        with torch.no_grad(), reading(ReadOptions(**wording or {"special_tokens": "spell"})):
            return work(model, replace(entry, source=source))
    except SupersededError as error:
        entry.status, entry.note = "superseded", str(error)
        return _Failure(error)
    except _DAMAGE as error:
        cause = first_line(error)
        return _Failure(
            cause if isinstance(error, InputError) else f"its record is damaged ({cause})"
        )


def _on_model(source: ModelFiles, bits: int | None, works: dict[Entry, Work]) -> dict[Entry, Any]:
    """Each result or `_Failure`. The model is loaded once for each way of loading it."""
    found: dict[Entry, Any] = {}
    for load in dict.fromkeys(CHECKS[entry.claim.check].load for entry in works):
        own = [entry for entry in works if CHECKS[entry.claim.check].load is load]
        gc.collect()  # one model in memory at a time
        model = load(source, own[0].options.replace(dtype="auto"))
        if bits and not hasattr(model, "blocks"):
            found |= dict.fromkeys(own, _Failure("--quantize cannot round this kind of model"))
        else:
            if bits:
                quantize(model.blocks, f"int{bits}")
            found |= {entry: _attempt(works[entry], model, entry, source) for entry in own}
        del model
    return found


class _Measure:
    """Each claim's value at a stage, or why it has none. Nothing is measured twice."""

    def __init__(self) -> None:
        self._known: dict[Stage, dict[Entry, Measured | str]] = {}

    def __call__(
        self, source: ModelFiles, stage: Stage, wanted: Sequence[Entry]
    ) -> list[Measured | str]:
        known = self._known.setdefault(stage, {})
        if works := {e: CHECKS[e.claim.check].measure for e in wanted if e not in known}:
            log.info(f"Measuring {len(works)} claim(s) after {stage.name}.")
            for entry, x in _on_model(source, stage.bits, works).items():
                known[entry] = x if isinstance(x, Measured | str) else Measured(float(x))
        return [known[entry] for entry in wanted]


def _take_baselines(entries: Sequence[Entry], shelf: Shelf) -> None:
    by_start: dict[str, dict[Entry, Work]] = {}
    for entry in entries:
        if (work := CHECKS[entry.claim.check].baseline) and entry.step and entry.given is not None:
            by_start.setdefault(entry.step.weights_before, {})[entry] = work
    for weights, works in by_start.items():
        lacking = _Failure("it needs the model that its step started from: add --search MODEL")
        source = shelf.find(weights)
        found = _on_model(source, None, works) if source else dict.fromkeys(works, lacking)
        for entry, baseline in found.items():
            if isinstance(baseline, _Failure):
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
    entries: Sequence[Entry], stages: Sequence[Stage], shelf: Shelf, measure: _Measure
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


def _trace(broken: list[Entry], stages: Sequence[Stage], shelf: Shelf, measure: _Measure) -> None:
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
    measure = _Measure()
    _take_baselines([e for e in entries if e.status is None], shelf)
    _verify([e for e in entries if e.status is None], stages, shelf, measure)
    if not (wanted := [e for e in entries if e.status is None]):
        return
    for entry, found in zip(wanted, measure(present, stages[-1], wanted), strict=True):
        if isinstance(found, Measured):
            entry.record(found)
            entry.trail[stages[-1].name] = found.value
        elif entry.status is None:
            entry.skip(found)
    _trace([e for e in wanted if e.status == "broken" and e.traceable], stages, shelf, measure)
