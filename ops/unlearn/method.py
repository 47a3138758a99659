"""Unlearning as a training method: what it reads before, and measures after."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from tllm.ops.core.generation.own_text import sampled_text
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.claims import perplexity_claim
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.likelihood import loss_per_token, probabilities, token_scores
from tllm.ops.core.models.loading import weights_dtype
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.scoring import perplexity_ratio
from tllm.ops.core.progress import log, warn
from tllm.ops.core.results import Requirement
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.text.examples import examples_digest, running_text
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.windows import evaluation_windows, reported
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.run import TrainingMethod, formatter
from tllm.ops.core.training.settings import make_plan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.core.uncertainty import Estimates, mean_of, ratio_of, uncertainty, values
from tllm.ops.unlearn.claims import probability_claims, row_probabilities
from tllm.ops.unlearn.covering import covered_by
from tllm.ops.unlearn.evidence import Knowledge, Reference, Rows, privacy
from tllm.ops.unlearn.inputs import UnlearnInputs
from tllm.ops.unlearn.objectives import Misdirection, Objective, Unlikelihood
from tllm.ops.unlearn.probe import train_probe
from tllm.ops.unlearn.regularizer import KLRegularizer
from tllm.ops.unlearn.settings import goal_of, training_defaults, tuned_modules
from tllm.ops.unlearn.step import UnlearnStep
from tllm.ops.unlearn.stopping import EarlyStopping, Monitored

_REPORTED_ROWS = 1024
_WATCHED_ROWS = 96
_WATCHED_SAMPLES, _HELD_SAMPLES = 32, 64
_HEADROOM = 0.97  # of the target, for weights that are saved in 16 bits


class Unlearning(TrainingMethod):
    def __init__(self, job: TrainingJob, request: UnlearnInputs) -> None:
        self._request, self._seed, shape = request, job.options.seed, job.checkpoint.architecture
        self._words = words = formatter(job)
        self._forget, self._retain = words.examples(request.forget), words.examples(request.retain)
        self._reported = Rows("the forget set", words, request.forget, _REPORTED_ROWS)
        self._holdout = Rows("the holdout set", words, request.holdout, _REPORTED_ROWS)
        self._reported_retain = subsample(self._retain, _REPORTED_ROWS)
        self._reference, pair = None, (request.forget, request.holdout)
        if request.reference:
            self._reference = Reference(request.reference, job.options, words, pair, _REPORTED_ROWS)
        text = request.eval_text and evaluation_windows(
            request.eval_text, words.encoder, shape.context
        )
        self._text = list(map(running_text, text or []))
        defaults = training_defaults(request.recipe, lora=bool(job.settings.rank))
        plan = make_plan(job.settings, defaults, shape, len(self._forget))
        self.plan = plan.confined(tuned_modules(request.recipe, shape))
        self.settings = request.settings.model_dump() | asdict(request.recipe) | words.settings
        sets = (self._forget, self._retain, self._text)
        self.data = list(map(examples_digest, sets))
        # The two sets' gradients, and the weights of the best step so far.
        self.working_set = WorkingSet([*self._forget, *self._retain], vectors=3)
        self.sizes = {"forget_examples": len(self._forget), "retain_examples": len(self._retain)}
        self.lessons = Lessons(forgotten=request.forget, covers=covered_by(request.forget))
        self._details: dict[str, Any] = {}
        self._headroom = 1 if weights_dtype(job.checkpoint, job.options) == "float32" else _HEADROOM

    def observe(self, model: Model) -> None:
        watched = 0 if self._text else _WATCHED_SAMPLES
        held = _HELD_SAMPLES if self._request.recipe.text_weight else 0
        if watched + held:
            log.info("Sampling ordinary text, to protect it.")
        samples = sampled_text(model, watched + held, 0) if watched + held else []
        self._text, self._held = self._text or samples[:watched], samples[watched:]

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        forget = trainable.read(self._forget, task="Reading the forget set")
        retain = trainable.read(self._reported_retain, task="Reading the retain set")
        text = trainable.read(self._text, task="Reading ordinary text").log_probs
        forget_before, self._retain_before = map(
            probabilities, (forget.log_probs, retain.log_probs)
        )
        self._forget_before = subsample(forget_before, _REPORTED_ROWS)
        # Stopping looks at a quarter of the text, and the report at the rest.
        self._text_before = loss_per_token(reported(text))
        watched = Monitored(
            forget=subsample(self._forget, _WATCHED_ROWS),
            retain=subsample(self._reported_retain, _WATCHED_ROWS),
            reported=subsample(self._forget, _REPORTED_ROWS),
            text=self._text[1::4],
            forget_probability=fmean(subsample(forget_before, _WATCHED_ROWS)),
            retain_probability=fmean(subsample(self._retain_before, _WATCHED_ROWS)),
            text_loss=loss_per_token(text[1::4]),
        )
        settings, before = self._request.settings, fmean(self._forget_before)
        target = self._details["forget_target"] = settings.target(before)
        watch = EarlyStopping(
            trainable, watched, settings, self.plan.steps, target * self._headroom
        )
        log.info(f"Forget probability {before:.3f}; target {target:.3f}.")
        return UnlearnStep(
            trainable,
            self._request.recipe,
            self._objective(trainable),
            watch,
            (self._forget, self._retain),
            forget.sums(),
            self.plan.batch_size,
            self._seed,
            KLRegularizer(trainable, self._held, self._seed) if self._held else None,
        )

    def _objective(self, trainable: TrainableModel) -> Objective:
        recipe, probe = self._request.recipe, None
        if recipe.loss == "misdirection":
            return Misdirection(trainable, self._forget, recipe.layer or 0, self._seed)
        if recipe.probe_weight:
            probe = train_probe(trainable, self._forget, self._retain, recipe.layer, self._seed)
            self._details["probe"] = {"layer": probe.layer, "accuracy": probe.accuracy}
        return Unlikelihood(recipe, probe)

    def own_drills(self) -> list[Drill]:
        target, retained = self._details["forget_target"], subsample(self._retain, _WATCHED_ROWS)
        return [
            Drill("ceiling", self._reported.examples, "probability", 0.9 * target, 0.1 * target),
            Drill("floor", retained, "probability", slack=0.02),
            Drill("same", self._held or self._text[1::4]),
        ]

    def observe_again(self, exact: Model) -> None:
        self._forget_before = row_probabilities(exact, self._reported.examples, "forget")
        self._retain_before = row_probabilities(exact, self._reported_retain, "retain")
        self._text_before = loss_per_token(token_scores(exact, reported(self._text), "Perplexity"))

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        forget = Knowledge(saved, self._reported)
        retain = row_probabilities(saved, self._reported_retain, "retain")
        text = token_scores(saved, reported(self._text), "Perplexity")
        estimates = {
            "forget_probability": mean_of(forget.probabilities),
            "forget_probability_before": mean_of(self._forget_before),
            "retain_probability": mean_of(retain),
            "retain_probability_before": mean_of(self._retain_before),
            "retain_kept": ratio_of(retain, self._retain_before),
        } | privacy(saved, forget, self._holdout, self._reference)
        metrics = values(estimates) | {
            "forget_probability_max": max(forget.probabilities),
            "perplexity_ratio": perplexity_ratio(self._text_before, loss_per_token(text)),
            "overlap": self._request.overlap,
        }
        ending = {key: log[-1][key] for key in ("stopped", "kept_step")}
        self._explain(metrics, **ending)
        return Findings(
            metrics,
            self._claims(estimates, metrics["perplexity_ratio"]),
            ending | self._details | uncertainty(estimates),
            goals=[Requirement("forget_probability", "<=", self._goal)],
            retired=self.lessons.covers,
        )

    @property
    def _goal(self) -> float:
        return goal_of(self._details["forget_target"])

    def _explain(self, metrics: dict[str, float], stopped: str, kept_step: int) -> None:
        settings, target = self._request.settings, self._details["forget_target"]
        reached = f"Forget probability is {metrics['forget_probability']:.3f}"
        short = f"{reached}, short of the target of {target:.3g}"
        if stopped == "floor":
            warn(
                f"{short}. Going further put retained quality below the floor, so these are the "
                f"weights of step {kept_step}. Try more --retain data, or a lower --lr."
            )
        elif stopped == "steps":
            warn(f"{short}, and the steps ran out. Raise --steps or --lr.")
        elif metrics["forget_probability"] > self._goal:
            warn(f"{short}, on the saved weights. Try --dtype float32.")
        else:
            log.info(f"{reached}: the target was reached at step {kept_step}.")
        kept, ratio = metrics["retain_kept"], metrics["perplexity_ratio"]
        if kept < settings.retain_floor or ratio > settings.max_perplexity_ratio:
            warn(
                "The floor held on the samples that training watched, but not in the final "
                f"scoring: retain_kept is {kept:.3f} and perplexity_ratio {ratio:.3f}."
            )

    def _claims(self, estimates: Estimates, ratio: float) -> list[Claim]:
        stated = self._words.settings | {"limit": _REPORTED_ROWS}
        claims = probability_claims(estimates, stated, self._goal)
        if self._request.eval_text:  # the model's own samples may quote the forget set
            claims.append(perplexity_claim(ratio, self._text_before, len(self._text), {}))
        return claims
