"""The edit operations: check everything that can be checked without torch, then run."""

from typing import Any

from pydantic import NonNegativeInt

from tllm.ops.core.checkpoints.depth import added_blocks
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.claims import TEXT
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.outputs import open_for_output
from tllm.ops.core.options import DEFAULT_MODEL, KeepSettings, RunOptions
from tllm.ops.core.progress import log
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, DataFile, Emit, MainModel, Place
from tllm.ops.core.storage.publishing import rejected_place
from tllm.ops.edit import revision
from tllm.ops.edit.facts.keep import read_kept
from tllm.ops.edit.facts.records import listed_row, read_facts, read_removals
from tllm.ops.edit.history import earlier_facts, gate_units, live_facts
from tllm.ops.edit.inputs import EditJob
from tllm.ops.edit.locate.snapshot import cached_snapshot
from tllm.ops.edit.scoring.probes import RATES
from tllm.ops.edit.scoring.report_file import report_file
from tllm.ops.edit.settings import EditSettings, make_plan

METRICS = (
    *RATES,
    "kept",
    "perplexity_ratio",
    "earlier_efficacy",
    "removed_still_hold",
    "facts",
    "removed",
)


@operation("edit", METRICS, records=True)
def edit_facts(
    facts: Data | None,
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    settings: EditSettings = EditSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    remove: Data | None = None,
    sync: bool = False,
    max_removed: NonNegativeInt | None = None,
    corpus: DataFile | None = None,
    eval_text: DataFile | None = None,
    keep: DataFile | None = None,
    target_field: str | None = None,
    patch: bool = False,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` that states the facts, and score it from its saved files.

    Args:
        facts: Questions and answers, or statements: a file, - or hf://name. In Python, a list of
            mappings too.
        remove: Facts of earlier edits to take back, or just their prompts.
        sync: Make the model's facts equal to --facts, and do only the work that differs.
        max_removed: The most facts that --sync may remove. Default: half, or 10 if that is more.
        corpus: Text to protect. Default: the model's own samples.
        eval_text: Text for perplexity and prefixes. Default: held-out corpus.
        keep: Prompts whose answers must not change.
        target_field: The field that holds the target, such as ZsRE's alt.
        patch: Save only the changed tensors.
    """
    if patch and settings.grow:
        raise InputError("--patch keeps its base's shapes. Drop --grow, or drop --patch.")
    _check_request(facts, remove, max_removed, sync=sync)
    checked = [] if facts is None else read_facts(facts, target_field, settings.on_conflict)
    removals = [] if remove is None else read_removals(remove, None if checked else target_field)
    kept = [] if keep is None else read_kept(keep, checked)
    inputs = (facts, remove, corpus, eval_text, keep)
    # Perplexity is measured on the last of these that is given.
    texts = [None if text is None else TEXT.take(text) or None for text in (corpus, eval_text)]
    checkpoint, destination = open_for_output(
        model, out, inputs, options, force=force, has_goal=True, resume=resume
    )
    if patch and options.dtype not in {"auto", checkpoint.dtype}:
        raise InputError("--patch keeps its base's number type. Drop --dtype, or drop --patch.")
    make_plan(settings, checkpoint.architecture, 1)  # refuses wrong layers
    for place in (destination.path, rejected_place(destination.path)):
        report_file(place).check(inputs)
    live = live_facts(checkpoint, settings.system)
    if sync:
        asked = revision.mirror(checked, live, settings.on_conflict, max_removed)
    else:
        asked = revision.revise(checked, removals, live, settings.on_conflict)
    going = {fact.key for fact in (*asked.taught, *asked.taken_back)}
    job = EditJob(
        checkpoint=checkpoint,
        facts=asked.taught,
        earlier=[old.fact for key, old in live.items() if key not in going],
        removed=[old.fact for key, old in live.items() if key in going],
        live=live,
        sync=sync,
        gate_units=gate_units(checkpoint),
        added_blocks=added_blocks(checkpoint),
        snapshot=cached_snapshot(checkpoint),
        keep=kept,
        corpus=texts[0],
        eval_text=texts[1],
        settings=settings,
        options=options,
        out=destination,
        patch=patch,
    )
    from tllm.ops.edit.runner import run  # torch takes seconds to import

    return run(job)


def _check_request(
    facts: Data | None, remove: Data | None, max_removed: int | None, *, sync: bool
) -> None:
    if sync and remove is not None:
        raise InputError("--sync removes what --facts lacks. Drop --remove, or drop --sync.")
    if facts is None and remove is None:
        raise InputError("--sync needs --facts." if sync else "Give --facts, --remove or both.")
    if max_removed is not None and not sync:
        raise InputError("--max-removed goes with --sync. Add that, or drop it.")


def remove_facts(facts: Data, out: Place, *, model: MainModel, **others: Any) -> Result:
    """Write to `out` a copy of `model` without these facts, or those that have these prompts.

    It takes the other arguments of `edit_facts`.
    """
    return edit_facts(None, out, model=model, remove=facts, **others)


def sync_facts(facts: Data, out: Place, *, model: MainModel, **others: Any) -> Result:
    """Write to `out` a copy of `model` whose facts are these and no others.

    It takes the other arguments of `edit_facts`.
    """
    return edit_facts(facts, out, model=model, sync=True, **others)


@operation("edit list", ["facts"])
def list_facts(
    model: MainModel = DEFAULT_MODEL,
    *,
    emit: Emit = lambda _: None,
    options: RunOptions = RunOptions(),
) -> Result:
    """The facts that edits taught and no later step took back, oldest first, as `details.facts`.

    It reads the lineage and loads no weights. `tllm audit` tells whether they still hold.
    """
    checkpoint = open_checkpoint(model, options.base)
    rows = list(map(listed_row, earlier_facts(checkpoint, [])))
    if options.dry_run:
        return planned(model=str(checkpoint.folder), facts=len(rows))
    if not rows:
        log.info("This model has no live facts.")
    for row in rows:
        emit(row)
    return Result(None, {"facts": len(rows)}, {"facts": rows})
