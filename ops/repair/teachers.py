"""The drills of a repair, each read from a model that shows what its claim wants."""

import gc
from collections.abc import Sequence
from dataclasses import replace

from tllm.ops.audit.stages import list_stages
from tllm.ops.core.checkpoints.files import Checkpoint, as_checkpoint
from tllm.ops.core.checkpoints.shelf import Shelf
from tllm.ops.core.keeping.drills import KEEPERS, Drill
from tllm.ops.core.keeping.lessons import touching
from tllm.ops.core.keeping.protection import drills_of
from tllm.ops.core.lifecycle.entries import Entry
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.model import Model
from tllm.ops.core.progress import log, warn
from tllm.ops.core.text.examples import Formatter
from tllm.ops.core.text.samples import Sample, subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.mending import Practices, anchors, practised
from tllm.ops.core.training.settings import DEFAULT_WINDOW
from tllm.ops.repair.inputs import RepairJob

_FORGETTING = "unlearn.forget_probability"
_ROUNDED_LEAD = 2.0  # logits
_KEPT_ROWS, _KEPT_SLACK = 256, 0.05  # nats a token


def is_rounding(entry: Entry) -> bool:
    """Whether it holds on the weights as they are, and fails once --quantize has rounded them."""
    return (entry.broken_by or "").startswith("rounding")


def _teacher(source: Checkpoint, entry: Entry, shelf: Shelf) -> Checkpoint | None:
    """The last checkpoint on which the audit saw it hold."""
    if is_rounding(entry):
        return source
    stages = list_stages(source, None)
    names = [stage.name for stage in stages]
    blamed = (entry.broken_by or "").partition(" or ")[0]
    before = stages[names.index(blamed) - 1] if blamed in names[1:] else None
    found = shelf.find(before.weights) if before and before.number >= entry.number else None
    return as_checkpoint(found) if found else None


def _forgotten_since(teacher: Checkpoint, entries: Sequence[Entry]) -> list[Sample] | None:
    """What the teacher still knows and must not pass on. None if that is not at hand."""
    later = [
        entry
        for entry in entries
        if entry.claim.check == _FORGETTING and entry.number > len(teacher.lineage.steps)
    ]
    is_known = all(entry.given is not None for entry in later)
    return [sample for entry in later for sample in entry.given] if is_known else None


def _without(drill: Drill, forgotten: Sequence[Sample], model: Model) -> Drill:
    encoder = Encoder(model.tokenizer)
    quoting = set(touching((encoder.decode(e.tokens) for e in drill.examples), forgotten))
    return replace(drill, examples=[e for at, e in enumerate(drill.examples) if at not in quoting])


def _due(drill: Drill, entry: Entry, attempt: int) -> Drill:
    """Training sees the exact weights, so it overshoots by as much as rounding takes away."""
    if entry.status != "broken":
        return drill
    drill, value, now = replace(drill, is_due=True), entry.claim.value, entry.now or 0.0
    if not is_rounding(entry) or drill.slack is None or drill.aim == "same":
        return drill
    if drill.claimed is None:
        return replace(drill, lead=_ROUNDED_LEAD * attempt, slack=0)
    if drill.level != "probability":
        return replace(drill, claimed=min(drill.claimed + attempt * (now - value), 0))
    claimed = min(drill.claimed * (value / max(now, 1e-9)) ** attempt, 1)
    return replace(drill, claimed=claimed, slack=drill.slack * claimed / max(value, 1e-9))


def from_teachers(
    job: RepairJob, source: Checkpoint, entries: Sequence[Entry], attempt: int
) -> Practices:
    """For the broken claims that are about how the model used to behave."""
    shelf, taught = Shelf(source, job.search), dict[str, tuple[Checkpoint, list[Entry]]]()
    for entry in entries:
        if entry.status == "broken" and KEEPERS[entry.claim.check].needs_teacher:
            teacher = _teacher(source, entry, shelf)
            if teacher is None or _forgotten_since(teacher, entries) is None:
                lack = (
                    "the forget set: add --with"
                    if teacher
                    else "one on which it held: add --search"
                )
                warn(f"To mend {entry.name} from an earlier checkpoint, repair needs {lack}.")
            else:
                taught.setdefault(teacher.weights_hash, (teacher, []))[1].append(entry)
    found: Practices = {}
    for teacher, own in taught.values():
        log.info(f"Reading {teacher.folder}, on which {', '.join(e.name for e in own)} held.")
        gc.collect()  # one model in memory at a time
        model, forgotten = (
            load_model(teacher, job.reading),
            _forgotten_since(teacher, entries) or [],
        )
        drills = [(e, _due(d, e, attempt)) for e in own for d in drills_of(model, e, mending=True)]
        found |= practised(model, [(e, _without(d, forgotten, model)) for e, d in drills])
        del model
    return found


def from_itself(job: RepairJob, model: Model, entries: Sequence[Entry], attempt: int) -> Practices:
    """The claims that state what they want, those that hold, and what nothing claims."""
    own = [
        entry
        for entry in entries
        if entry.status == "held"
        or (entry.status == "broken" and not KEEPERS[entry.claim.check].needs_teacher)
    ]
    drills: list[tuple[Entry | None, Drill]] = [
        (entry, _due(drill, entry, attempt))
        for entry in own
        for drill in drills_of(model, entry, mending=True)
    ]
    has_text = any(entry.claim.check == "perplexity_ratio" for entry in entries)
    others = anchors(model, job.options.seed, text=not has_text)
    context = model.architecture.context
    words = Formatter(Encoder(model.tokenizer), context, chat=None, window=DEFAULT_WINDOW)
    kept = subsample(words.examples(job.keep, closed=True), _KEPT_ROWS)
    others.append(Drill("floor", kept, slack=_KEPT_SLACK))
    return practised(model, [*drills, *((None, drill) for drill in others)])
