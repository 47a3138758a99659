"""Measure the claims on the present weights, then go back to see what broke any of them."""

import gc
import math
from collections.abc import Callable, Sequence

from tllm.ops.audit.checks import Checks
from tllm.ops.audit.claims import Entry, Measured, SupersededError
from tllm.ops.audit.stages import Shelf, Stage
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError, first_line
from tllm.ops.core.models.compression import round_weights
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import log, warn
from tllm.ops.eval.inputs import ROUNDINGS

# A lineage may come from a stranger, with any values in it.
_DAMAGE = (InputError, KeyError, TypeError, ValueError, IndexError, RecursionError)
_SAME = 2e-3  # the share by which a value may differ on the same weights and data
Measure = Callable[[Checkpoint, Stage, Sequence[Entry]], list[Measured | str]]


def _measurer(entries: Sequence[Entry], options: RunOptions) -> Measure:
    def attempt(checks: Checks, entry: Entry) -> Measured | str:
        try:
            return checks(entry)
        except SupersededError as error:
            entry.status, entry.note = "superseded", str(error)
            return entry.note
        except _DAMAGE as error:
            cause = first_line(error)
            return cause if isinstance(error, InputError) else f"its record is damaged ({cause})"

    def measure(source: Checkpoint, stage: Stage, wanted: Sequence[Entry]) -> list[Measured | str]:
        """Each claim's value, or why it has none."""
        gc.collect()  # one model in memory at a time
        log.info(f"Measuring {len(wanted)} claim(s) after {stage.name}.")
        model = load_model(source, options.replace(dtype="auto"))
        if stage.bits:
            blocks = model.net.get_submodule(model.architecture.family.blocks)
            round_weights(blocks, *ROUNDINGS[f"int{stage.bits}"])
        checks = Checks(model, source, entries, options)
        return [attempt(checks, entry) for entry in wanted]

    return measure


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


def _verify(
    entries: Sequence[Entry], stages: Sequence[Stage], shelf: Shelf, measure: Measure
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
        found = zip(wanted, measure(source, stage, wanted), strict=True)
        wrong = {
            entry.need
            for entry, now in found
            if isinstance(now, Measured)
            and not math.isclose(now.value, now.then or entry.claim.value, rel_tol=_SAME)
        }
        for entry in (entry for entry in wanted if entry.need in wrong):
            entry.skip(f"this is not the data of step {entry.number}: it gives another value there")
            warn(f"--with {entry.need}: {entry.note}.")


def _trace(broken: list[Entry], stages: Sequence[Stage], shelf: Shelf, measure: Measure) -> None:
    """Backwards, so the step that is named is the one after which the claim never held again."""
    made = {id(e): next(at for at, s in enumerate(stages) if s.number == e.number) for e in broken}
    failing = dict.fromkeys(made, len(stages) - 1)  # the earliest stage that each is known to fail
    for at in reversed(range(len(stages) - 1)):
        wanted = [e for e in broken if made[id(e)] <= at and e.broken_by is None]
        if wanted and (source := shelf.find(stages[at].weights)):
            for entry, found in zip(wanted, measure(source, stages[at], wanted), strict=True):
                if isinstance(found, Measured):
                    entry.trail[stages[at].name] = found.value
                    if entry.holds(found):
                        _blame(entry, stages[at + 1 : failing[id(entry)] + 1])
                    else:
                        failing[id(entry)] = at
    for entry in (entry for entry in broken if entry.broken_by is None):
        suspects = stages[made[id(entry)] + 1 : failing[id(entry)] + 1]
        if suspects and not entry.missed_goal:
            _blame(entry, suspects)
        else:
            _never_held(entry, stages[made[id(entry)]])


def measure_claims(
    present: Checkpoint,
    entries: Sequence[Entry],
    stages: Sequence[Stage],
    shelf: Shelf,
    options: RunOptions,
) -> None:
    measure = _measurer(entries, options)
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
