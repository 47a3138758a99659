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
from tllm.ops.core.results import Result
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.core.text.examples import Formatter
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.export import export, merged_weights
from tllm.ops.core.training.frozen_base import is_coarse, load_for_scoring, load_for_training
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.loop import DivergedError, Loop
from tllm.ops.core.training.memory import WorkingSet, training_peak
from tllm.ops.core.training.parallel import wants_sharding
from tllm.ops.core.training.parameters import linear_layers
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import Runner, TrainableModel


class TrainingMethod(ABC):
    """A training method with its data. `tune` calls its functions in the order below."""

    plan: TrainPlan
    settings: dict[str, Any]  # its own, for the lineage: nothing about the data
    data: object  # all the tokens that it reads, so that --resume can tell runs apart
    sizes: dict[str, Any]  # for --dry-run
    working_set = WorkingSet()  # for its estimate of memory

    @property
    def runner(self) -> Runner:
        """How the model reads examples."""
        return run_examples

    def observe(self, model: Model) -> None:  # noqa: B027
        """Look at the starting model while it is still whole, and can generate."""

    @abstractmethod
    def train_step(self, trainable: TrainableModel) -> TrainStep:
        """The model still has the starting weights, even in a resumed run."""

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
        peak = training_peak(
            source, job.options, method.plan, method.working_set, checkpointing=checkpointing
        )
        plan = {"plan": self.settings, "estimate": estimate(peak), "preview": job.preview.rows}
        return {"model": str(source.folder)} | self._method.sizes | plan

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
                checkpointing = job.settings.gradient_checkpointing
                trainable = TrainableModel(
                    model, plan, options.seed, checkpointing=checkpointing, runner=method.runner
                )
                stack.callback(trainable.close)
                loop = Loop(
                    method.train_step(trainable), plan, resume_state, job.settings.save_seconds
                )
            log.info(f"Training {trainable.size:,} parameters. The log is {log_file}.")
            with timed("train"):
                rows = loop.run(write)
            method.trained()
            resumed, tuned = loop.resumed_steps, trainable.tuned()
        del loop
        if ranks.rank():
            return None
        with timed("save"):
            kept = export(job, plan, tuned, merged, space.staged)
        tokens, seconds = (sum(row[key] for row in rows) for key in ("tokens", "seconds"))
        self._details = {
            "trained_parameters": trainable.size,
            "tokens_per_second": round(tokens / seconds, 1),
            "ranks": ranks.world_size(),
            "sharded": trainable.sharded,
            "resumed_steps": resumed,
        }
        self._log, self._kept = rows, kept
        base = str(source.base_folder) if job.settings.adapter else None
        return open_checkpoint(space.staged, base, encoders=True)

    def measure(self, saved: Checkpoint, space: Workspace) -> Findings:
        log.info("Scoring the saved files.")
        options, base = self._job.options, self._method.plan.base_dtype
        with self._timed("evaluate"):
            if is_coarse(base):
                self._method.observe_again(load_for_scoring(self._job.checkpoint, options, base))
                gc.collect()
            found = self._method.measure(load_for_scoring(saved, options, base), self._log)
        metrics = found.metrics | {"steps": len(self._log), "update_kept": self._kept}
        details = found.details | self._method.sizes | {"plan": self.settings} | self._details
        details |= peaks() | {"stages": self._timed.stages}
        return replace(found, metrics=metrics, details=details, files={"log": self._log_name})
