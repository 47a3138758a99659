"""Training as a method: load, train, save, reload and measure."""

import gc
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch

from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.keeping.practice import Practice
from tllm.ops.core.keeping.protection import Protection
from tllm.ops.core.lifecycle.memory import estimate
from tllm.ops.core.lifecycle.method import Findings, Method, carry_out
from tllm.ops.core.lifecycle.outputs import evidence_name
from tllm.ops.core.models.devices import choose_device, peaks
from tllm.ops.core.models.likelihood import run_examples
from tllm.ops.core.models.loading import (
    check_loadable,
    load_tokenizer,
    skeleton,
)
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.saving import saved_size
from tllm.ops.core.progress import Stopwatch, log
from tllm.ops.core.ranks import wants_sharding
from tllm.ops.core.results import Result
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.places import remember_place
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.core.text.examples import Formatter
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.export import export, merged_weights
from tllm.ops.core.training.frozen_base import is_coarse, load_for_scoring, load_for_training
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.loop import DivergedError, Loop
from tllm.ops.core.training.memory import WorkingSet, training_peak
from tllm.ops.core.training.mending import mending_plan, practised, slipped_in
from tllm.ops.core.training.parameters import linear_layers
from tllm.ops.core.training.rehearsal import Rehearsing, has_slipped, mend, trained_reader
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import Runner, TrainableModel

HELD_ROWS = 64
_MENDING_SHARE = 4  # mending takes at most one step in this many, or _FEWEST_MENDING
_FEWEST_MENDING = 60


class TrainingMethod(ABC):
    """A training method with its data. `tune` calls its functions in the order below."""

    plan: TrainPlan
    settings: dict[str, Any]  # its own, for the lineage: nothing about the data
    data: object  # all the tokens that it reads, so that --resume can tell runs apart
    sizes: dict[str, Any]  # for --dry-run
    working_set = WorkingSet()  # for its estimate of memory
    lessons = Lessons()  # they overrule earlier claims

    @property
    def runner(self) -> Runner:
        """How the model reads examples."""
        return run_examples

    def observe(self, model: Model) -> None:  # noqa: B027
        """Look at the starting model while it is still whole, and can generate."""

    @abstractmethod
    def train_step(self, trainable: TrainableModel) -> TrainStep:
        """The model still has the starting weights, even in a resumed run."""

    def own_drills(self) -> list[Drill]:
        """What training achieved, which must stay while an earlier claim is mended."""
        return [Drill("same", subsample(self.working_set.examples, HELD_ROWS))]

    def trained(self) -> None:  # noqa: B027
        """Take what is needed from the training step, and let go of it."""

    def observe_again(self, exact: Model) -> None:
        """Training saw a rounded base. Measure anew, on the stored one, what `measure` compares."""
        self.observe(exact)

    @abstractmethod
    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        """Score the reloaded output, on rank 0 alone."""


def formatter(job: TrainingJob) -> Formatter:
    encoder, context = Encoder(load_tokenizer(job.checkpoint)), job.checkpoint.architecture.context
    return Formatter(
        encoder, context, chat=job.settings.chat, window=job.settings.window, preview=job.preview
    )


def tune(job: TrainingJob, method: TrainingMethod) -> Result:
    return carry_out(_Training(job, method), job.out, job.options)


def needed_bytes(job: TrainingJob) -> int:
    return 0 if job.settings.adapter else saved_size(job.checkpoint, job.options.dtype)


class _Training(Method[Checkpoint]):
    def __init__(self, job: TrainingJob, method: TrainingMethod) -> None:
        self._job, self._method, self._timed = job, method, Stopwatch()
        self._protection = protection = Protection(job.checkpoint, job.options, method.lessons)
        if method.runner is not run_examples:
            protection.give_up("this method does not read text from left to right")
        method.plan = replace(method.plan, frozen_layers=protection.frozen_layers)
        self.source, self.settings = job.checkpoint, method.settings | asdict(method.plan)
        self.needed_bytes = needed_bytes(job)
        self._log_name = evidence_name(job.checkpoint, "log.jsonl")

    def plan(self) -> dict[str, Any]:
        job, source = self._job, self._job.checkpoint
        check_loadable(source, job.options)
        linear_layers(skeleton(source), source.architecture, self._method.plan.modules)
        if not job.options.dry_run:
            return {}
        method, checkpointing = self._method, job.settings.gradient_checkpointing
        held = method.working_set
        held = replace(held, vectors=held.vectors + bool(self._protection))
        peak = training_peak(source, job.options, method.plan, held, checkpointing=checkpointing)
        plan = {"plan": self.settings, "estimate": estimate(peak), "preview": job.preview.rows}
        return (
            {"model": str(source.folder)} | self._method.sizes | plan | self._protection.details()
        )

    def run(self, space: Workspace) -> Checkpoint | None:
        try:
            with torch.enable_grad():
                return self._train(space)
        except DivergedError:
            space.discard_progress()
            raise

    def _train(self, space: Workspace) -> Checkpoint | None:
        job, method, timed = self._job, self._method, self._timed
        source, options, plan = job.checkpoint, job.options, method.plan
        log_file = space.staged / self._log_name
        shards = ranks.world_size() if wants_sharding() else 1
        inputs = (
            source.weights_hash,
            method.data,
            method.settings,
            asdict(plan),
            options.seed,
            shards,
            [entry.name for entry in self._protection.entries],
        )
        resume_state = ResumeState(space.progress, cache.digest(inputs), resume=job.out.resume)

        def write(row: LogRow) -> None:
            if ranks.rank() == 0:
                log_file.parent.mkdir(parents=True, exist_ok=True)
                with log_file.open("a", encoding="ascii") as file:
                    file.write(json.dumps(row) + "\n")

        with ranks.joined(choose_device(options.device)), ExitStack() as stack:
            with timed("prepare"):
                model = load_for_training(source, options, plan)
                merged = merged_weights(model, source)
                method.observe(model)
                self._practices = practised(model, self._protection.drills(model))
                checkpointing = job.settings.gradient_checkpointing
                trainable = TrainableModel(
                    model, plan, options.seed, checkpointing=checkpointing, runner=method.runner
                )
                stack.callback(trainable.close)
                step = self._step(trainable)
                loop = Loop(step, plan, resume_state, job.settings.save_seconds, step.descent)
            log.info(f"Training {trainable.size:,} parameters. The log is {log_file}.")
            with timed("train"):
                rows = loop.run(write)
            resumed = loop.resumed_steps
            del loop, step
            mended = self._mend(trainable)
            method.trained()
            tuned = trainable.tuned()
        if ranks.rank():
            return None
        with timed("save"):
            kept = export(job, plan, tuned, merged, space.staged)
        if source.kind == "full":  # for going back to it, as `unlearn --method distill` does
            remember_place(source.weights_hash, source.folder)
        tokens, seconds = (sum(row[key] for row in rows) for key in ("tokens", "seconds"))
        self._details = {
            "trained_parameters": trainable.size,
            "tokens_per_second": round(tokens / seconds, 1),
            "ranks": ranks.world_size(),
            "sharded": trainable.sharded,
            "resumed_steps": resumed,
        } | ({"mending_steps": mended} if mended else {})
        self._log, self._kept = rows, kept
        base = str(source.base_folder) if job.settings.adapter else None
        return open_checkpoint(space.staged, base, encoders=True)

    def _step(self, trainable: TrainableModel) -> TrainStep:
        method, step = self._method, self._method.train_step(trainable)
        if not self._practices:
            return step
        tokens = method.working_set.step_tokens(method.plan)
        return Rehearsing(step, [*self._practices], tokens, self._job.options.seed)

    def _mend(self, trainable: TrainableModel) -> int:
        """More steps, for the claims that replay has not held. Gives their number."""
        practices, plan = [*self._practices], self._method.plan
        if not practices:
            return 0
        with self._timed("mend"):
            if not has_slipped(trainable, practices):
                return 0
            log.info("Some earlier claims have slipped, so they get more steps.")
            own = [drill for drill in self._method.own_drills() if drill.examples]
            practices += [Practice(trained_reader(trainable), drill) for drill in own]
            steps = max(plan.steps // _MENDING_SHARE, _FEWEST_MENDING)
            gentle = mending_plan(self._job.checkpoint, steps, plan.frozen_layers, plan.lora_rank)
            return len(mend(trainable, practices, gentle, self._job.options.seed)[0])

    def measure(self, saved: Checkpoint, space: Workspace) -> Findings:
        log.info("Scoring the saved files.")
        options, base = self._job.options, self._method.plan.base_dtype
        with self._timed("evaluate"):
            if is_coarse(base):
                self._method.observe_again(load_for_scoring(self._job.checkpoint, options, base))
                gc.collect()
            slipped = slipped_in(model := load_for_scoring(saved, options, base), self._practices)
            found = self._protection.report(self._method.measure(model, self._log), slipped)
        metrics = found.metrics | {"steps": len(self._log), "update_kept": self._kept}
        details = found.details | self._method.sizes | {"plan": self.settings} | self._details
        details |= peaks() | {"stages": self._timed.stages}
        return replace(found, metrics=metrics, details=details, files={"log": self._log_name})
