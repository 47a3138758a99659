"""Carry out a checked edit job: load, edit, save, reload, score, publish."""

import gc
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import torch

from tllm.ops.core import cache, ranks
from tllm.ops.core.cache import Store
from tllm.ops.core.checkpoints import open_checkpoint
from tllm.ops.core.devices import choose_device, peak_memory
from tllm.ops.core.errors import RunError
from tllm.ops.core.journal import Journal
from tllm.ops.core.loading import (
    check_loadable,
    load_model,
    load_tokenizer,
    read_tensor,
    stored_names,
)
from tllm.ops.core.model import Model
from tllm.ops.core.outputs import Findings, conclude, evidence_name
from tllm.ops.core.progress import Stopwatch, log, warn
from tllm.ops.core.prose import Windows, evaluation_windows
from tllm.ops.core.publishing import Workspace, workspace
from tllm.ops.core.results import Result
from tllm.ops.core.saving import changed_tensors, save_checkpoint, save_patch, saved_size
from tllm.ops.core.scoring import perplexity_ratio
from tllm.ops.core.tokens import Encoder
from tllm.ops.edit import evaluation, history
from tllm.ops.edit.editor import Editor
from tllm.ops.edit.estimates import estimate
from tllm.ops.edit.facts import Fact
from tllm.ops.edit.job import METRICS, Job
from tllm.ops.edit.settings import Plan
from tllm.ops.edit.texts import Texts, gather_texts
from tllm.ops.edit.wordings import Phraser
from tllm.ops.edit.writing import Matrices

_STATISTICS_VERSION = 1  # raise it when what is cached changes in meaning
_LONG_JOB = 500  # facts; from here, the targets of a collapsed edit are worth keeping


@dataclass(frozen=True)
class _Edited:
    """What scoring needs from the editing half, once that model has been let go."""

    plan: Plan
    texts: Texts
    before: evaluation.Observation
    earlier: list[Fact]
    changed: list[str]
    details: dict[str, Any]


def run(job: Job) -> Result:
    checkpoint, context = job.checkpoint, job.checkpoint.architecture.context
    encoder = Encoder(load_tokenizer(checkpoint))
    phraser = Phraser(encoder, context, job.settings.chat)
    phraser.check([*job.facts, *job.earlier])
    eval_text = job.eval_text and evaluation_windows(job.eval_text, encoder, context)
    check_loadable(checkpoint, job.options)
    if len(job.facts) > checkpoint.architecture.mlp_width:
        warn(
            f"There are more facts than the {checkpoint.architecture.mlp_width:,} units of this "
            "model's MLP. Expect misses, and changed answers about other subjects."
        )
    store = _statistics_store(job)
    if job.options.dry_run:
        return Result(
            metrics=dict.fromkeys(METRICS) | {"facts": len(job.facts)},
            details={
                "dry_run": True,
                "model": str(checkpoint.folder),
                "out": str(job.out),
                "plan": asdict(job.plan),
                "estimate": estimate(job, phraser, first_run=not store.exists()),
            },
        )
    timed, leader = Stopwatch(), ranks.rank() == 0
    needed = 0 if job.patch else saved_size(checkpoint, job.options.dtype)
    held = workspace(job.out, force=job.force, needed_bytes=needed)
    with (
        held if leader else nullcontext(Workspace(job.out, job.force)) as space,
        torch.enable_grad(),
    ):
        edited = _edit(job, phraser, eval_text or None, store, space, timed)
        gc.collect()  # one model in memory at a time
        return (
            Result() if edited is None else _score_and_publish(job, phraser, edited, space, timed)
        )


def _statistics_store(job: Job) -> Store:
    config = job.checkpoint.config.items()
    unimportant = {"_name_or_path", "transformers_version", "dtype", "torch_dtype"}
    shape = {key: value for key, value in config if key not in unimportant}
    original, own = (
        cache.cache_folder() / "statistics" / cache.digest(_STATISTICS_VERSION, weights, shape)
        for weights in (history.original_weights(job.checkpoint), job.checkpoint.weights_hash)
    )
    return Store(own, borrowed=original)


def _edit(
    job: Job,
    phraser: Phraser,
    eval_text: Windows | None,
    store: Store,
    space: Workspace,
    timed: Stopwatch,
) -> _Edited | None:
    """Stage the edited checkpoint. Other ranks help with the first stages and return None."""
    checkpoint, options = job.checkpoint, job.options
    fitted = [(fact.prompt, fact.target, fact.span) for fact in job.facts]
    # The two limits only choose among the pieces, so a resumed run may change them.
    settings = asdict(job.settings) | {"collapse_ratio": None, "max_perplexity_ratio": None}
    inputs = (checkpoint.weights_hash, fitted, job.corpus, eval_text, settings)
    journal = Journal(space.progress, cache.digest(inputs, options.seed), resume=job.resume)
    with ranks.joined(choose_device(options.device)):
        with timed("load"):
            model = load_model(checkpoint, options)
        with timed("statistics"):
            texts = gather_texts(model, store, job.corpus, eval_text)
        with timed("evaluate"):
            held = evaluation.holds(model, [phraser.word(f) for f in job.earlier], "Earlier facts")
        # A fact that something has since undone, perhaps on purpose, is not brought back.
        earlier = [fact for fact, holds in zip(job.earlier, held, strict=True) if holds]
        editor = Editor(model, phraser, job.facts, earlier, job.plan, texts, options.seed, timed)
        hit = editor.measure(store)
        editor.find_targets(journal)
    if ranks.rank():
        return None
    with timed("evaluate"):
        before = evaluation.observe(model, phraser, job.facts, texts.report)
    matrices = Matrices(model, {n: _original(model, job, n) for n in job.plan.written_layers})
    editor.write(matrices, journal, job.settings.max_perplexity_ratio)
    with timed("save"):
        shape = checkpoint.architecture
        exact = {
            f"{shape.mlp_output(layer)}.weight": matrix.T if shape.family.transposed else matrix
            for layer, matrix in matrices.current.items()
        }
        changed = changed_tensors(model, checkpoint, exact)
        if job.patch:
            save_patch(checkpoint, changed, space.staged, job.out)
        else:
            save_checkpoint(checkpoint, changed, space.staged, options.dtype)
    details = {
        "statistics": "cached" if hit else "computed",
        "ranks": ranks.world_size(),
        "resumed_pieces": journal.reused,
        "target_flops": editor.target_operations,
    }
    return _Edited(editor.plan, texts, before, earlier, sorted(changed), details)


def _original(model: Model, job: Job, layer: int) -> torch.Tensor:
    """A float32 [d, m] copy, from disk if the model holds the matrix rounded."""
    matrix, shape, tensors = model.matrix(layer), model.architecture, job.checkpoint.tensors
    if matrix.dtype == torch.float32 or job.checkpoint.adapter:
        return matrix.float().cpu().clone()
    name = stored_names(model.net, tensors)[f"{shape.mlp_output(layer)}.weight"][0]
    stored = read_tensor(tensors[name]).float()
    return stored.T if shape.family.transposed else stored


def _collapsed(job: Job, space: Workspace, ratio: float) -> RunError:
    remedy = "Raise --covariance-weight, or set --max-perplexity-ratio."
    if len(job.facts) >= _LONG_JOB:
        remedy = "Repeat with --resume, and --max-perplexity-ratio or a higher --collapse-ratio."
    else:
        space.discard_progress()
    return RunError(
        f"The edit collapsed the model: perplexity grew {ratio:.3g} times, over the "
        f"--collapse-ratio of {job.settings.collapse_ratio:g}. Nothing was saved. {remedy}"
    )


def _score_and_publish(
    job: Job, phraser: Phraser, edited: _Edited, space: Workspace, timed: Stopwatch
) -> Result:
    texts, source = edited.texts, job.checkpoint
    log.info("Scoring the saved files.")
    with timed("evaluate"):
        saved = open_checkpoint(space.staged, str(source.base_folder) if job.patch else None)
        model = load_model(saved, replace(job.options, dtype="auto"))
        after = evaluation.observe(model, phraser, job.facts, texts.report)
        ratio = perplexity_ratio(edited.before.loss, after.loss)
        if not ratio <= max(job.settings.collapse_ratio, job.settings.max_perplexity_ratio or 0):
            raise _collapsed(job, space, ratio)
        rows = evaluation.fact_rows(
            model, phraser, job.facts, texts.scoring_prefixes, edited.before, after
        )
        kept = evaluation.holds(model, [phraser.word(f) for f in edited.earlier], "Earlier facts")
    metrics: dict[str, Any] = evaluation.rates(rows) | {
        "perplexity_ratio": ratio,
        "earlier_efficacy": fmean(kept) if kept else None,
        "facts": len(rows),
    }
    missed = [fact.where for fact, row in zip(job.facts, rows, strict=True) if not row["held"]]
    if missed and saved.weights_hash == source.weights_hash:
        space.discard_progress()
        raise RunError(
            "The edit changed no weight. Lower --covariance-weight, or use --dtype float32."
        )
    if missed:
        places = ", ".join(missed[:5]) + (", ..." if len(missed) > 5 else "")
        warn(f"{len(missed)} of {len(rows)} facts did not take hold: {places}")
    if not all(kept):
        warn(f"{kept.count(False)} of {len(kept)} facts from earlier edits no longer hold.")
    report = evidence_name(source, "edit", "facts.jsonl")
    claims = history.write_claims(
        space.staged,
        report,
        rows,
        metrics,
        sampled_text=texts.report if texts.report_is_sampled else None,
        loss_before=edited.before.loss,
        windows=len(texts.report) + len(texts.tuning),
    )
    settings = asdict(edited.plan) | {"corpus": "own samples" if job.corpus is None else "given"}
    details = {
        "plan": asdict(edited.plan),
        "changed_tensors": edited.changed,
        **edited.details,
        "peak_memory_bytes": peak_memory(),
        "stages": timed.stages,
    }
    return conclude(
        space,
        source,
        saved,
        Findings(metrics, claims, details),
        command="edit",
        settings=settings | {"chat": job.settings.chat},
        seed=job.options.seed,
        requirements=job.requirements,
        files={"report": report},
        bypassed_ledgers=job.bypassed_ledgers,
    )
