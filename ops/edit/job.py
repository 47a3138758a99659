"""The edit operation: check everything that can be checked without torch, then run."""

from tllm.ops.core.checkpoints.depth import added_blocks
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.claims import TEXT
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.lifecycle.outputs import open_for_output
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, DataFile, MainModel, Place
from tllm.ops.core.storage.publishing import rejected_place
from tllm.ops.edit.facts.keep import read_kept
from tllm.ops.edit.facts.records import read_facts
from tllm.ops.edit.history import gate_units, live_facts
from tllm.ops.edit.inputs import EditJob
from tllm.ops.edit.scoring.probes import RATES
from tllm.ops.edit.scoring.report_file import report_file
from tllm.ops.edit.settings import EditSettings, make_plan

METRICS = (*RATES, "kept", "perplexity_ratio", "earlier_efficacy", "facts")


@operation("edit", METRICS, records=True)
def edit_facts(
    facts: Data,
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    settings: EditSettings = EditSettings(),
    options: RunOptions = RunOptions(),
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
        corpus: Text to protect. Default: the model's own samples.
        eval_text: Text for perplexity and prefixes. Default: held-out corpus.
        keep: Prompts whose answers must not change.
        target_field: The field that holds the target, such as ZsRE's alt.
        patch: Save only the changed tensors.
    """
    if patch and settings.grow:
        raise InputError("--patch keeps its base's shapes. Drop --grow, or drop --patch.")
    checked = read_facts(facts, target_field, settings.on_conflict)
    kept = [] if keep is None else read_kept(keep, checked)
    inputs = (facts, corpus, eval_text, keep)
    # Perplexity is measured on the last of these that is given.
    texts = [None if text is None else TEXT.take(text) or None for text in (corpus, eval_text)]
    checkpoint, destination = open_for_output(
        model, out, inputs, options, force=force, has_goal=True, resume=resume
    )
    if patch and options.dtype not in {"auto", checkpoint.dtype}:
        raise InputError("--patch keeps its base's number type. Drop --dtype, or drop --patch.")
    make_plan(settings, checkpoint.architecture, len(checked))  # refuses wrong layers
    for place in (destination.path, rejected_place(destination.path)):
        report_file(place).check(inputs)
    live, taught = live_facts(checkpoint, settings.system), {fact.key for fact in checked}
    job = EditJob(
        checkpoint=checkpoint,
        facts=checked,
        earlier=[old.fact for key, old in live.items() if key not in taught],
        removed=[old.fact for key, old in live.items() if key in taught],
        live=live,
        gate_units=gate_units(checkpoint),
        added_blocks=added_blocks(checkpoint),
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
