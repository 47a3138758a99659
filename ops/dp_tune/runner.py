"""Carry out `dp-tune`: train under the ledger, save, state the guarantee, publish."""

import json
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.memory import MemoryEstimate, estimate, to_read
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.lifecycle.operation import current_call
from tllm.ops.core.lifecycle.outputs import evidence_name
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.models.likelihood import loss_per_token, token_scores
from tllm.ops.core.models.loading import check_loadable, skeleton
from tllm.ops.core.progress import log, warn
from tllm.ops.core.ranks import wants_sharding
from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.core.text.examples import PREVIEWED
from tllm.ops.core.training.frozen_base import load_for_scoring
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.memory import training_peak
from tllm.ops.core.training.mending import Mendable
from tllm.ops.core.training.parameters import linear_layers
from tllm.ops.core.training.run import needed_bytes
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.uncertainty import mean_of, uncertainty
from tllm.ops.dp_tune.budget.accounting import spent
from tllm.ops.dp_tune.budget.allowance import spent_budget
from tllm.ops.dp_tune.budget.statement import statement
from tllm.ops.dp_tune.claims import epsilon_claims
from tllm.ops.dp_tune.inputs import PrivateInputs
from tllm.ops.dp_tune.sgd.backbones import check_classifier
from tllm.ops.dp_tune.sgd.causal import all_examples, private_formatter, working_set
from tllm.ops.dp_tune.sgd.classifier import correct
from tllm.ops.dp_tune.sgd.mechanism import DPSGDStep, Mechanism
from tllm.ops.dp_tune.sgd.per_sample_model import PerSampleGradModel
from tllm.ops.dp_tune.sgd.tasks import default_bound, make_private_model, study_proxy, training_plan


@dataclass(frozen=True)
class _Trial:
    lr: float
    clip: float | None
    steps: int
    public_score: float | None


class PrivateTuning(Mendable):
    """DP-SGD, charged to the ledger. It shows `Protected` none of its rows."""

    def __init__(self, job: TrainingJob, request: PrivateInputs) -> None:
        self._job, self._request = job, request
        self.source, self.needed_bytes = job.checkpoint, needed_bytes(job)
        allowance, settings = request.allowance, request.settings
        self._plan = plan = training_plan(job, allowance.steps, allowance.batch_size)
        self.settings = {
            "task": request.task,
            "unit": settings.unit,
            "units": len(request.units),
            "batch_size": allowance.batch_size,
            "steps": allowance.steps,
            "trials": settings.trials,
            "sample_rate": allowance.step.sample_rate,
            "noise_multiplier": allowance.step.noise_multiplier,
            "delta": allowance.delta,
            "epsilon_before": spent(request.ledger.charges, allowance.delta),
            "lora_rank": plan.lora_rank if request.task == "causal" else 0,
            "modules": plan.modules,
            "base_dtype": plan.base_dtype,
        }
        self._details = {"ledger": str(request.ledger.path), "plan": self.settings}

    def freeze(self, layers: int) -> None:
        self._plan = replace(self._plan, frozen_layers=layers)

    def plan(self) -> dict[str, Any]:
        job, request = self._job, self._request
        _check(job, request, self._plan)
        if not request.allowance.step.private:
            warn("NOT PRIVATE: the noise comes from --seed. Use this output only for tests.")
        if not job.options.dry_run:
            return {}
        preview = job.preview.rows or [
            {"where": row.sample.where, "seen": f"{row.sample.text} ⟦{row.label}⟧"}
            for row, *_ in request.units[:PREVIEWED]
        ]
        planned = {"model": str(job.checkpoint.folder), "estimate": self._estimate()}
        return self._details | planned | {"preview": preview}

    def _estimate(self) -> MemoryEstimate:
        job, request = self._job, self._request
        if request.task == "classifier":
            return to_read([job.checkpoint], job.options, self._plan.micro_batch_tokens)
        words = private_formatter(job.checkpoint, job.settings.chat, job.settings.window)
        step = working_set(all_examples(words, request.units), len(request.units), self._plan)
        return estimate(training_peak(job.checkpoint, job.options, self._plan, step))

    def run(self, space: Workspace) -> Checkpoint | None:
        job, request = self._job, self._request
        with ranks.joined(choose_device(job.options.device)):
            private_model, self._best, self._trials = _train(job, request, self._plan, space)
        if ranks.rank():
            return None
        self._kept, private = private_model.save(space.staged), request.allowance.step.private
        chosen = {"lr": self._best.lr, "clip": self._best.clip, "private": private}
        self.settings = self.settings | chosen
        base = str(job.checkpoint.base_folder) if job.settings.adapter else None
        return open_checkpoint(space.staged, base, encoders=True)

    def measure(self, saved: Checkpoint, space: Workspace) -> Findings:
        job, request = self._job, self._request
        privacy = statement(request.ledger, request.allowance, len(request.units), self._best.steps)
        name = evidence_name(job.checkpoint, "privacy.json")
        (space.staged / name).parent.mkdir(parents=True)
        (space.staged / name).write_text(json.dumps(privacy, indent=2) + "\n", encoding="ascii")
        measured, spread = _measure(job, request, saved)
        metrics = {key: privacy.get(key) for key in current_call().metrics} | measured
        details = {"privacy": privacy, "trials": list(map(asdict, self._trials))}
        return Findings(
            metrics | {"update_kept": self._kept},
            epsilon_claims(privacy, name),
            self._details | spread | details,
            files={"statement": name},
            bypassed_ledgers=[] if privacy["private"] else [privacy["ledger_id"]],
        )


def _check(job: TrainingJob, request: PrivateInputs, plan: TrainPlan) -> None:
    """What can go wrong with the model or a row is refused before any budget is spent."""
    source = job.checkpoint
    if wants_sharding():
        raise InputError("dp-tune needs each record's whole gradient, so it cannot use FSDP.")
    if request.task != "causal":
        check_classifier(source)
    if source.architecture.is_encoder:
        choose_device(job.options.device)
        if source.kind != "full":
            raise InputError(f"{source.folder}: merge this adapter into its encoder first.")
        return
    check_loadable(source, job.options)
    if request.task == "causal":
        linear_layers(skeleton(source), source.architecture, plan.modules)
        words = private_formatter(source, job.settings.chat, job.settings.window, job.preview)
        all_examples(words, [*request.units, *request.public, *request.proxy])


def _train(
    job: TrainingJob, request: PrivateInputs, plan: TrainPlan, space: Workspace
) -> tuple[PerSampleGradModel, _Trial, list[_Trial]]:
    """The learner is left with the best trial's weights."""
    settings, allowance, step = request.settings, request.allowance, request.allowance.step
    _check_ranks_agree(request)
    clips: tuple[float | None, ...] = settings.clip
    if settings.clipping == "automatic":
        clips = (None,)
    elif not clips and request.proxy:
        clips = (study_proxy(job, plan, request.proxy, step.noise_multiplier).clip,)
    private_model = make_private_model(job, plan, request.labels)
    clips = clips or (default_bound(private_model, plan, step.noise_multiplier),)
    private_model.load(ranks.my_share(request.units))
    log.info(
        f"Training {private_model.size:,} parameters, "
        f"with noise multiplier {step.noise_multiplier:.3g}."
    )
    seed = None if step.private else f"{job.options.seed}-{len(request.ledger.entries)}"
    mechanism = Mechanism(
        len(request.units),
        allowance.batch_size,
        step.noise_multiplier,
        SecureRandom(seed),
        partial(request.ledger.charge, step),
        allowance.steps_left,
    )
    grid = list(product(settings.lr or (private_model.default_rate(plan.steps),), clips))
    start = [weight.clone() for weight in private_model.weights] if len(grid) > 1 else []
    trials: list[tuple[_Trial, list[Tensor]]] = []
    for index, (lr, clip) in enumerate(grid):
        if index:
            torch._foreach_copy_(private_model.weights, start)
        resume_state = ResumeState(space.progress / str(index), step.run, resume=job.out.resume)
        if job.out.resume and _saved_steps(resume_state) > allowance.charged:
            raise InputError(
                f"{request.ledger.path} lacks steps that the interrupted run took, so ε would be "
                "too low. Restore it, or name it with --ledger."
            )
        train_step = DPSGDStep(private_model, mechanism, clip)
        loop = Loop(train_step, replace(plan, lr=lr), resume_state, job.settings.save_seconds)
        if steps := len(loop.run()):
            loop.save()  # these steps are paid for, whatever fails later
            score = private_model.score(request.public) if start else None
            weights = [weight.clone() for weight in private_model.weights] if start else []
            trials.append((_Trial(lr, clip, steps, score), weights))
    if not trials:
        used = spent(request.ledger.charges, allowance.delta)
        raise spent_budget(request.ledger, used, settings.epsilon)
    if (done := sum(trial.steps for trial, _ in trials)) < (wanted := len(grid) * plan.steps):
        warn(f"Repeated steps were charged again, so the budget ran out after {done} of {wanted}.")
    best, weights = min(trials, key=lambda pair: pair[0].public_score or 0)
    if weights:
        torch._foreach_copy_(private_model.weights, weights)
    return private_model, best, [trial for trial, _ in trials]


def _saved_steps(resume_state: ResumeState) -> int:
    return max((int(name.split("-")[1]) for name in resume_state.names("state-*")), default=0)


def _check_ranks_agree(request: PrivateInputs) -> None:
    allowance = request.allowance
    figures = [len(request.units), allowance.batch_size, allowance.steps, allowance.steps_left]
    mine = torch.tensor(figures)
    if not ranks.everywhere(ranks.total(mine.clone()).equal(mine * ranks.world_size())):
        raise InputError("The ranks see different data or ledgers. Give all the same files.")


def _measure(
    job: TrainingJob, request: PrivateInputs, saved: Checkpoint
) -> tuple[dict[str, float], dict[str, Any]]:
    """Only ever on public rows."""
    if not request.public:
        return {}, {}
    log.info("Scoring the saved files.")
    if request.task == "classifier":
        accuracy = mean_of(correct(job, saved, request.public))
        return {"eval_accuracy": accuracy.value}, uncertainty({"eval_accuracy": accuracy})
    words = private_formatter(saved, job.settings.chat, job.settings.window)
    model = load_for_scoring(saved, job.options, job.settings.base_dtype)
    scores = token_scores(model, all_examples(words, request.public), "Scoring")
    return {"eval_loss": loss_per_token(scores)}, {}
