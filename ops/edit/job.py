"""The edit operation: check everything that can be checked without torch, then run."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.data.records import read_texts
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.outputs import open_for_output
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.results import Requirement, Result, parse_requirements
from tllm.ops.core.storage.provenance import read_input, recording
from tllm.ops.core.storage.publishing import rejected_place
from tllm.ops.core.storage.text_files import Source
from tllm.ops.edit.facts.keep import Kept, read_kept
from tllm.ops.edit.facts.records import Fact, FactSource, read_facts
from tllm.ops.edit.history import earlier_facts, gate_units
from tllm.ops.edit.scoring.probes import RATES
from tllm.ops.edit.scoring.report_file import report_file
from tllm.ops.edit.settings import EditSettings, make_plan

METRICS = (*RATES, "kept", "perplexity_ratio", "earlier_efficacy", "facts")


@dataclass(frozen=True, kw_only=True)
class EditJob:
    """Checked inputs."""

    checkpoint: Checkpoint
    facts: list[Fact]
    earlier: list[Fact]
    gate_units: dict[int, list[int]]  # that earlier edits took over
    keep: list[Kept]
    corpus: list[str] | None
    eval_text: list[str] | None
    settings: EditSettings
    options: RunOptions
    requirements: list[Requirement]
    out: Path
    force: bool
    resume: bool
    patch: bool


def edit_facts(
    facts: FactSource,
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    settings: EditSettings | None = None,
    options: RunOptions | None = None,
    corpus: Source | None = None,
    eval_text: Source | None = None,
    keep: Source | None = None,
    target_field: str | None = None,
    patch: bool = False,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` that states the facts, and score it from its saved files.

    `facts` is a path or a list of mappings. The other arguments are the flags of `tllm edit`.
    Raises InputError for bad input and RunError if the edit fails; `out` is then untouched.
    """
    settings, options = settings or EditSettings(), options or RunOptions()
    with collecting_warnings() as warnings, recording():
        requirements = parse_requirements(options.require, METRICS)
        if settings.max_perplexity_ratio:
            requirements.append(
                Requirement("perplexity_ratio", "<=", settings.max_perplexity_ratio)
            )
        checked = read_facts(facts, target_field, settings.on_conflict)
        kept = [] if keep is None else read_kept(keep, checked)
        inputs = (facts, corpus, eval_text, keep)
        # Perplexity is measured on the last of these that is given.
        texts = [read_input("text", source, read_texts) or None for source in (corpus, eval_text)]
        checkpoint, destination = open_for_output(
            model, out, inputs, options, requirements, force=force, has_goal=True, resume=resume
        )
        if patch and options.dtype not in {"auto", checkpoint.dtype}:
            raise InputError("--patch keeps its base's number type. Drop --dtype, or drop --patch.")
        make_plan(settings, checkpoint.architecture, len(checked))  # refuses wrong layers
        for place in (destination, rejected_place(destination)):
            report_file(place).check(inputs)
        job = EditJob(
            checkpoint=checkpoint,
            facts=checked,
            earlier=earlier_facts(checkpoint, checked),
            gate_units=gate_units(checkpoint),
            keep=kept,
            corpus=texts[0],
            eval_text=texts[1],
            settings=settings,
            options=options,
            requirements=requirements,
            out=destination,
            force=force,
            resume=resume,
            patch=patch,
        )
        from tllm.ops.edit.runner import run  # torch takes seconds to import

        return replace(run(job), warnings=warnings)
