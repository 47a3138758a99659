"""The first half of an edit job: load the model, ask it, change it, and stage the checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tllm.ops.core import ranks
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.models.loading import weights_dtype
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.saving import (
    changed_tensors,
    declare_ends,
    save_checkpoint,
    save_patch,
)
from tllm.ops.core.progress import Stopwatch
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.cache import Store
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.core.text.windows import Windows
from tllm.ops.edit.assumptions import for_editing
from tllm.ops.edit.bank.banking import Bank
from tllm.ops.edit.bank.layout import SUBJECTS
from tllm.ops.edit.division import Division, divide
from tllm.ops.edit.facts.prompts import PromptBuilder, PromptVariant
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.gates.starting import start_gating
from tllm.ops.edit.growth import Loader
from tllm.ops.edit.history import original_weights
from tllm.ops.edit.inputs import EditJob
from tllm.ops.edit.locate.editor import Editor, Guarded
from tllm.ops.edit.locate.snapshot import Snapshot, restored
from tllm.ops.edit.scoring import evaluation, probes, upkeep
from tllm.ops.edit.scoring.evaluation import Scoring
from tllm.ops.edit.settings import EditPlan
from tllm.ops.edit.texts import Texts, gather_texts
from tllm.ops.edit.weights import Weights


@dataclass(frozen=True)
class Before:
    """What the unedited model said."""

    scoring: Scoring
    claimed: Scoring  # the same without --system, which is not stored, for the claims
    kept: list[PromptVariant]
    earlier: list[Fact]  # those that had right replies
    loss: float


@dataclass(frozen=True)
class Changed:
    """What scoring needs, once the model that was edited has been let go."""

    plan: EditPlan
    texts: Texts
    before: Before
    gate_units: dict[int, list[int]]
    details: dict[str, Any]
    facts: Sequence[Fact]  # the job's, in order, with their units
    parts: Division
    snapshot: Snapshot | None  # for the next edit


def _resume_state(job: EditJob, eval_text: Windows | None, space: Workspace) -> ResumeState:
    fitted = [(fact.prompt, fact.target, fact.span, fact.chat, fact.history) for fact in job.facts]
    # The two limits only choose among the pieces, so a resumed run may change them.
    settings = job.settings.model_dump() | {"collapse_ratio": None, "max_perplexity_ratio": None}
    fitted += [(fact.prompt, "", fact.span, fact.chat, fact.history) for fact in job.removed]
    kept = [(kept.history, kept.prompt) for kept in job.keep]
    inputs = (job.checkpoint.weights_hash, fitted, kept, job.corpus, eval_text, settings)
    return ResumeState(
        space.progress,
        cache.digest(inputs, job.snapshot is None, job.options.seed),
        resume=job.out.resume,
    )


def _observe(
    job: EditJob,
    model: Model,
    builder: PromptBuilder,
    asked: Sequence[probes.Probe],
    earlier: list[Fact],
    texts: Texts,
) -> Before:
    scoring = Scoring(model, builder, job.facts, asked)
    claimed = Scoring(model, builder.public(), job.facts, asked) if builder.system else scoring
    return Before(
        scoring,
        claimed,
        evaluation.kept_replies(model, builder, job.keep),
        earlier,
        upkeep.loss(model, job.checkpoint, job.options, texts.report),
    )


def _starting_point(job: EditJob, model: Model) -> tuple[EditJob, dict[str, Tensor]]:
    """The snapshot's tensors if the edit starts from them. A damaged one counts as missing."""
    if job.snapshot is None or not divide(job, model.architecture, job.earlier).rewound:
        return job, {}
    tensors = job.snapshot.tensors()
    is_whole = ranks.everywhere(tensors is not None)
    return (job, tensors or {}) if is_whole else (replace(job, snapshot=None), {})


def _next_snapshot(job: EditJob, parts: Division, weights: Weights) -> Snapshot | None:
    source, snapshot = job.checkpoint, job.snapshot
    if job.added_blocks or source.adapter or job.settings.recipe == "paper":
        return None
    if snapshot is None and parts.written and not any(old.written for old in job.live.values()):
        snapshot = Snapshot(weights=source.weights_hash, gate_units=job.gate_units)
    elif snapshot is None:
        return None
    else:
        amended = snapshot.amended + len(parts.written) + len(parts.withdrawn)
        snapshot = snapshot.model_copy(update={"amended": 0 if parts.rewound else amended})
    flags = sorted({*snapshot.flags, *job.unstored_flags})
    return snapshot.model_copy(update={"flags": flags}).extended(source, weights.changed)


def change(
    job: EditJob,
    load: Loader,
    builder: PromptBuilder,
    eval_text: Windows | None,
    store: Store,
    space: Workspace,
    timed: Stopwatch,
) -> Changed | None:
    """Other ranks help with statistics and targets, and return None."""
    options, resume_state = job.options, _resume_state(job, eval_text, space)
    editor, hits = None, []
    with ranks.joined(choose_device(options.device)):
        with timed("load"):
            job, model = load()  # from here, layers have their numbers in the output
            checkpoint, model = job.checkpoint, for_editing(model)
            job, start = _starting_point(job, model)
        with timed("statistics"), restored(model, start):
            if start and job.snapshot and job.snapshot.weights == original_weights(checkpoint):
                store = replace(store, own=store.borrowed)
            written = divide(job, model.architecture, job.earlier).written_in_all
            texts = gather_texts(model, store, job.corpus, eval_text, written)
        with timed("evaluate"):
            right = upkeep.holding(model, builder, job.earlier, job.live)
            # A fact that something has since undone, perhaps on purpose, is not brought back.
            earlier = upkeep.worth_protecting(model, builder, job.earlier, right)
            most = job.settings.scored_facts
            asked = probes.all_probes(job.facts, texts.scoring_prefixes, builder, most)
            before = _observe(job, model, builder, asked, right, texts)
        parts = divide(job, model.architecture, earlier)
        weights = Weights(model, checkpoint, weights_dtype(checkpoint, options))
        if parts.rewound and job.snapshot:
            weights.restore(start)
            job = replace(job, gate_units=job.snapshot.gate_units)
        if SUBJECTS in job.added_blocks:
            bank = Bank(model, weights, builder, job.added_blocks, job.earlier, timed)
        gating = start_gating(
            job,
            model,
            weights,
            builder,
            parts.gated,
            holding=right,
            scored=asked,
            text=texts.statistics,
            timed=timed,
        )
        if gating:
            protected = [w.tokens for w in (*before.kept, *map(builder.word, parts.guarded))]
            hits.append(gating.free_units(texts.statistics, protected, job.gate_units, store))
        units = (gating.taken if gating else {}) or job.gate_units
        if parts.written_in_all:
            guarded = Guarded(parts.guarded, before.kept)
            editor = Editor(
                model,
                builder,
                parts.written,
                guarded,
                parts.plan,
                texts,
                options.seed,
                timed,
                parts.withdrawn,
            )
            hits.append(editor.measure(store, units))
            editor.find_targets(resume_state)
    if ranks.rank():
        return None
    if editor:
        editor.write(weights, resume_state, job.settings.max_perplexity_ratio)
    facts = job.facts
    if parts.banked:
        taught = bank.teach(parts.banked, before.kept, texts, store, resume_state, options.seed)
        with_units = {fact: fact for fact in taught}  # units take no part in equality
        facts = [with_units.get(fact, fact) for fact in facts]
    if gating:
        stated = (*parts.written, *parts.banked, *parts.guarded)
        gating.teach(resume_state, [builder.word(f).tokens for f in stated if not f.chat])
    with timed("save"):
        changed = changed_tensors(model, checkpoint, weights.changed)
        if job.patch:
            save_patch(checkpoint, changed, space.staged)
        else:
            save_checkpoint(checkpoint, changed, space.staged, options.dtype)
            ends = [builder.reply(fact)[-1] for fact in job.facts if fact.chat][:1]
            declare_ends(checkpoint, ends, space.staged)
        snapshot = _next_snapshot(job, parts, weights)
    details = {
        "gated_facts": len(parts.gated),
        "banked_facts": len(parts.banked),
        "answer_gates": sum(len(fact.units[1:]) for fact in facts),
        "written_facts": len(parts.written),
        "changed_tensors": sorted(changed),
        "statistics": "cached" if all(hits) else "computed",
        "ranks": ranks.world_size(),
        "resumed_pieces": resume_state.reused,
        "target_flops": editor.target_operations if editor else 0,
    }
    return Changed(
        editor.plan if editor else parts.plan,
        texts,
        before,
        units,
        details,
        facts,
        parts,
        snapshot,
    )
