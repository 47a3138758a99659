"""Carry out a checked edit job: change the model, reload it from its files, score and publish."""

import gc
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.evidence import as_lines, private_name
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.errors import RunError
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.claims import perplexity_claim
from tllm.ops.core.lifecycle.method import Findings, Method, carry_out
from tllm.ops.core.lifecycle.operation import current_call
from tllm.ops.core.lifecycle.outputs import evidence_name
from tllm.ops.core.models.devices import peaks
from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer, skeleton
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.saving import save_checkpoint, save_patch, saved_size
from tllm.ops.core.models.scoring import perplexity_ratio
from tllm.ops.core.progress import Stopwatch, log, one_line
from tllm.ops.core.results import Requirement, Result
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.cache import Store
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.text.conversations import Turn
from tllm.ops.core.text.samples import Sample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.text.windows import evaluation_windows
from tllm.ops.core.training.mending import Mendable, Protected
from tllm.ops.edit import drills, estimates, history, revision
from tllm.ops.edit.changing import Before, Changed, change
from tllm.ops.edit.claims import EFFICACY_GOAL, rate_claims
from tllm.ops.edit.division import divide, needed_blocks, with_shared_gates
from tllm.ops.edit.experts import with_experts
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import Fact, note_places
from tllm.ops.edit.growth import Growth
from tllm.ops.edit.inputs import EditJob
from tllm.ops.edit.keeping import routing_layers
from tllm.ops.edit.scoring import evaluation, removal, report, upkeep
from tllm.ops.edit.scoring.evaluation import Outcome
from tllm.ops.edit.scoring.report_file import report_file

_STATISTICS_VERSION = 1  # raise it when what is cached changes in meaning
_SAMPLES = "text.jsonl"
_LONG_JOB = 500  # facts; from here, the targets of a collapsed edit are worth keeping


def run(job: EditJob) -> Result:
    encoder, settings = Encoder(load_tokenizer(job.checkpoint)), job.settings
    builder = PromptBuilder(
        encoder, job.checkpoint.architecture.context, settings.chat, settings.system
    )
    job = replace(job, facts=list(map(builder.settled, job.facts)))
    job = _differing(job, builder) if job.sync else job
    summary = revision.summary(job.facts, job.taken_back, job.live) if job.live or job.sync else {}
    job = with_shared_gates(job)
    is_copied = not job.checkpoint.adapter and job.options.dtype == "auto"
    is_idle = is_copied and not (job.facts or job.removed or job.options.dry_run)
    method = _Copying(job) if is_idle else _Editing(job, builder)
    protected = Protected(method, job.options) if isinstance(method, _Editing) else method
    limit = settings.max_perplexity_ratio
    bounds = [Requirement("perplexity_ratio", "<=", limit)] if limit else []
    if job.options.dry_run:
        result = carry_out(protected, job.out, job.options)
        details, counts = (
            summary | result.details,
            {"facts": len(job.facts), "removed": len(job.taken_back)},
        )
        is_written = isinstance(method, _Editing) and method.parts.written
        shown = tuple(name for name in details if name != "plan" or is_written)
        return replace(result, metrics=result.metrics | counts, details=details, shown=shown)
    if method.costs.keys() & {"Statistics", "Sampling text"}:
        log.info("A model's first edit takes longer, to cache its statistics for the next.")
    with one_line("Editing", method.costs), torch.enable_grad():
        result = carry_out(protected, job.out, job.options, bounds)
    if ranks.rank():
        return result
    place = result.output or Path(result.details["rejected"])
    written = report_file(place).publish(as_lines(method.report), private=True)
    details = {"report": str(written)} | result.details
    details |= {"changes": summary["changes"]} if summary else {}
    grown = ("added_parameters",) if details.get("added_blocks") else ()
    shown = (*("changes",) * bool(summary), *grown, *method.highlights, "report", "rejected")
    shown += ("earlier_claims",) * ("earlier_claims" in details)
    return replace(result, details=details, shown=shown)


def _differing(job: EditJob, builder: PromptBuilder) -> EditJob:
    """A sync without the facts that the model has, and that hold."""
    live, same = job.live, revision.unchanged(job.facts, job.live)
    unknown = [fact for fact in same if live[fact.key].holds is None]
    if unknown and job.options.dry_run:
        log.info(
            f"A real run asks {len(unknown)} unchanged fact(s), and teaches again any that miss."
        )
    elif unknown:
        builder.check(unknown)
        found = upkeep.answered(
            load_model(job.checkpoint, job.options), builder, unknown, "Earlier replies"
        )
        gc.collect()  # one model in memory at a time
        live = live | {f.key: replace(live[f.key], holds=holds) for f, holds in found.items()}
    facts = revision.differing(job.facts, live)
    staying = {fact.key for fact in same} - {fact.key for fact in facts}
    return replace(
        job,
        facts=facts,
        earlier=[old.fact for key, old in live.items() if key in staying],
        removed=[old.fact for key, old in live.items() if key not in staying],
        live=live,
    )


class _Copying(Method[Checkpoint]):
    """A sync with nothing to do. It loads no weights."""

    def __init__(self, job: EditJob) -> None:
        self._job, self.source = job, job.checkpoint
        self.costs: dict[str, float] = {}
        self.highlights: dict[str, Any] = {}
        self.report: list[dict[str, Any]] = []
        self._holding = [fact for fact in job.earlier if job.live[fact.key].holds]
        self.settings = {
            "lapsed_facts": _lapsed(job, self._holding),
            "snapshot": job.snapshot and job.snapshot.model_dump(),
        }
        self.needed_bytes = 0 if job.patch else saved_size(job.checkpoint, "auto")

    def run(self, space: Workspace) -> Checkpoint | None:
        job = self._job
        if ranks.rank():
            return None
        (save_patch if job.patch else save_checkpoint)(job.checkpoint, {}, space.staged)
        return open_checkpoint(space.staged, str(job.checkpoint.base_folder) if job.patch else None)

    def measure(self, saved: Checkpoint, space: Workspace) -> Findings:
        log.info("The model has these facts already, so its weights are unchanged.")
        unchanged = {"perplexity_ratio": 1.0, "earlier_efficacy": 1.0 if self._holding else None}
        unchanged["kept"] = 1.0 if self._job.keep else None
        efficacy = len(self._holding) / len(self._job.earlier)
        return Findings(unchanged | {"efficacy": efficacy, "facts": 0, "removed": 0})


class _Editing(Mendable):
    own_checks = "edit."

    def __init__(self, job: EditJob, builder: PromptBuilder) -> None:
        checkpoint, context, encoder = job.checkpoint, builder.context, builder.encoder
        self._job, self._builder = job, builder
        builder.check([*job.facts, *job.earlier, *job.taken_back], job.keep)
        self._text = evaluation_windows(job.eval_text, encoder, context) if job.eval_text else None
        check_loadable(checkpoint, job.options)
        self._shape = shape = with_experts(checkpoint.architecture, skeleton(checkpoint))
        self.parts = divide(job, shape, job.earlier)
        self._growth = growth = Growth(job, needed_blocks(job, shape, self.parts, builder))
        self._store, added = _statistics_store(job, growth), growth.new_parameters
        self.costs = estimates.costs(job, shape, self.parts, builder, self._store, added)
        self.source, self._timed = checkpoint, Stopwatch()
        self.needed_bytes = growth.needed_bytes()

    def plan(self) -> dict[str, Any]:
        job = self._job
        if not job.options.dry_run:
            return {}  # the estimate times a matrix product
        added = self._growth.new_parameters
        estimate = estimates.estimate(job, self._shape, self.parts, self.costs, added)
        return {
            "understood": report.understood(job.facts, self.parts),
            "model": str(job.checkpoint.folder),
            "plan": asdict(self.parts.plan),
            **(self._growth.details() if self._growth.blocks else {}),
            "estimate": estimate | {"disk_bytes": self.needed_bytes},
        }

    def run(self, space: Workspace) -> Checkpoint | None:
        job = self._job
        with self._growth.loader(space) as load:
            changed = change(job, load, self._builder, self._text, self._store, space, self._timed)
        if changed is None:
            return None
        self._changed, corpus = changed, "own samples" if job.corpus is None else "given"
        self.settings = asdict(changed.plan) | {"corpus": corpus, "chat": job.settings.chat}
        self.settings["gate_units"] = changed.gate_units
        self.settings["snapshot"] = changed.snapshot and changed.snapshot.model_dump()
        self.settings["added_blocks"] = self._growth.blocks
        return open_checkpoint(space.staged, str(job.checkpoint.base_folder) if job.patch else None)

    @property
    def lessons(self) -> Lessons:
        asked = (
            (f.where, Turn("user", f.prompt), Turn("assistant", f.target)) for f in self._job.facts
        )
        return Lessons([Sample(where, (prompt, target)) for where, prompt, target in asked])

    def own_drills(self, saved: Model) -> list[Drill]:
        return drills.holding(self._builder, [*self._job.facts, *self._job.earlier])

    def frozen_layers(self) -> int:
        return routing_layers([*self._changed.gate_units], self._growth.blocks)

    def measure(self, saved: Checkpoint, space: Workspace) -> Findings:
        job, changed, before = self._job, self._changed, self._changed.before
        with self._timed("evaluate"):
            options = job.options.replace(dtype="auto")
            model = load_model(saved, options)
            loss = upkeep.loss(model, saved, options, changed.texts.report)
            ratio = perplexity_ratio(before.loss, loss)
            most = max(job.settings.collapse_ratio, job.settings.max_perplexity_ratio or 0)
            if not ratio <= most:
                raise _collapsed(job, space, ratio)
            outcomes = before.scoring.outcomes(model)
            is_same = before.claimed is before.scoring
            claimed = outcomes if is_same else before.claimed.outcomes(model)
            _note_misses(job, saved, outcomes, space)
            found = evaluation.rates(outcomes) | {"kept": _kept(job, model, self._builder, before)}
            # Gates leave other units alone, but a write moves a matrix that all facts share.
            sample = None if changed.parts.written_in_all else job.settings.scored_facts
            steps = len(job.checkpoint.lineage.steps)
            earlier = upkeep.asked_again(model, self._builder, before.earlier, sample, steps)
            left = removal.left_behind(model, self._builder, job, changed, self._growth.blocks)
        found |= {"perplexity_ratio": ratio, "facts": len(job.facts)}
        found["earlier_efficacy"] = fmean(earlier.values()) if earlier else None
        found |= {"removed": len(job.taken_back), "removed_still_hold": left.share}
        goals = [Requirement("efficacy", ">=", EFFICACY_GOAL)] * bool(job.facts)
        if job.taken_back:
            goals += [Requirement("removed_still_hold", "<=", removal.MOST_LEFT)]
            goals += [Requirement("earlier_efficacy", ">=", EFFICACY_GOAL)] * bool(earlier)
        holding = [fact for fact in before.earlier if earlier.get(fact, True)]
        self.settings["lapsed_facts"] = _lapsed(job, holding)
        if job.sync and not job.facts:  # so that one --require serves every sync
            found["efficacy"] = len(holding) / len(job.earlier)
        scored = {"scored_facts": min(len(job.facts), job.settings.scored_facts)}
        if len(job.facts) > job.settings.scored_facts:
            log.info(
                f"Efficacy is over all {len(job.facts):,} facts, and the other rates over "
                f"{job.settings.scored_facts:,} of them (--scored-facts)."
            )
        self.highlights = report.highlights(outcomes, before.scoring.before) | left.details
        self.report = report.full_rows(job.facts, outcomes, before.scoring.before)
        details = self.highlights | {"plan": asdict(changed.plan)} | changed.details
        details |= scored | {"earlier_facts_asked": len(earlier)}
        return replace(
            _claimed(job, changed, claimed, ratio, space.staged),
            metrics={name: found[name] for name in current_call().metrics},
            details=details | self._growth.details() | peaks() | {"stages": self._timed.stages},
            goals=goals,
        )


def _statistics_store(job: EditJob, growth: Growth) -> Store:
    config = growth.original_config().items()
    unimportant = {"_name_or_path", "transformers_version", "dtype", "torch_dtype"}
    shape = {key: value for key, value in config if key not in unimportant}
    original, own = (
        cache.cache_folder() / "statistics" / cache.digest(_STATISTICS_VERSION, weights, shape)
        for weights in (history.original_weights(job.checkpoint), job.checkpoint.weights_hash)
    )
    return growth.store(own, borrowed=original)


def _collapsed(job: EditJob, space: Workspace, ratio: float) -> RunError:
    remedy = "Raise --covariance-weight, or set --max-perplexity-ratio."
    if len(job.facts) >= _LONG_JOB:
        remedy = "Repeat with --resume, and --max-perplexity-ratio or a higher --collapse-ratio."
    else:
        space.discard_progress()
    return RunError(
        f"The edit collapsed the model: perplexity grew {ratio:.3g} times, over the "
        f"--collapse-ratio of {job.settings.collapse_ratio:g}. Nothing was saved. {remedy}"
    )


def _kept(job: EditJob, model: Model, builder: PromptBuilder, before: Before) -> float | None:
    now = evaluation.kept_replies(model, builder, job.keep)
    kept = [old == new for old, new in zip(before.kept, now, strict=True)]
    changed = [prompt.where for prompt, same in zip(job.keep, kept, strict=True) if not same]
    note_places(f"{len(changed)} of {len(kept)} replies to --keep changed", changed)
    return fmean(kept) if kept else None


def _lapsed(job: EditJob, holding: Sequence[Fact]) -> dict[int, list[int]] | None:
    """Replies under --system say nothing of replies without it."""
    if job.settings.system and any(fact.chat for fact in (*job.facts, *job.earlier)):
        return None
    right = set(holding)
    return history.lapsed_setting(job.live[f.key] for f in job.earlier if f not in right)


def _claimed(
    job: EditJob, changed: Changed, outcomes: list[Outcome], ratio: float, folder: Path
) -> Findings:
    """Store what a later check needs. The model's samples may quote what it was trained on."""
    texts, facts = changed.texts, evidence_name(job.checkpoint, "facts.jsonl")
    if job.facts:
        (folder / facts).parent.mkdir(parents=True, exist_ok=True)
        (folder / facts).write_bytes(
            as_lines(history.claim_rows(changed.facts, set(changed.parts.written), outcomes))
        )
    text, private = {}, {}
    if texts.report_is_sampled:
        text["text"] = private_name(_SAMPLES)
        private[_SAMPLES] = as_lines({"tokens": tokens} for tokens in texts.report)
    windows = len(texts.report) + len(texts.tuning)
    banked = any(fact.units for fact in changed.facts)
    claims = [
        *rate_claims(evaluation.trials(outcomes), facts, text, banked=banked),
        perplexity_claim(ratio, changed.before.loss, windows, text),
    ]
    retired = history.retiring([*job.facts, *job.removed])
    return Findings({}, claims, private=private, retired=retired)


def _note_misses(
    job: EditJob, saved: Checkpoint, outcomes: list[Outcome], space: Workspace
) -> None:
    asked = [outcome for outcome in outcomes if outcome.probe.kind == "efficacy"]
    missed = [job.facts[outcome.probe.fact].where for outcome in asked if not outcome.passed]
    if missed and saved.weights_hash == job.checkpoint.weights_hash:
        space.discard_progress()
        raise RunError(
            "The edit changed no weight. Lower --covariance-weight, or use --dtype float32."
        )
    note_places(f"{len(missed)} of {len(asked)} facts did not take hold", missed)
