"""Unlearning as a training method: what it reads before, and measures after."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from tllm.ops.core.generation.own_text import sampled_replies, sampled_text
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.keeping.lessons import Lessons, touching
from tllm.ops.core.lifecycle.claims import perplexity_claim
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.likelihood import loss_per_token, probabilities, token_scores
from tllm.ops.core.models.loading import skeleton, weights_dtype
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.scoring import perplexity_ratio
from tllm.ops.core.progress import log
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.text.examples import Example, examples_digest, running_text
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.windows import evaluation_windows, reported
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.parameters import linear_layers
from tllm.ops.core.training.run import TrainingMethod, formatter
from tllm.ops.core.training.settings import make_plan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.core.uncertainty import Estimates, mean_of, ratio_of, uncertainty, values
from tllm.ops.unlearn.claims import probability_claims, row_probabilities
from tllm.ops.unlearn.covering import covered_by
from tllm.ops.unlearn.declining import declined, declining_rows
from tllm.ops.unlearn.evidence import Knowledge, Reference, Rows, privacy
from tllm.ops.unlearn.inputs import UnlearnInputs
from tllm.ops.unlearn.outcome import Forgetting
from tllm.ops.unlearn.settings import goal_of, training_defaults, tuned_modules
from tllm.ops.unlearn.steps.making import Material, StepMaker, whitened_working_set
from tllm.ops.unlearn.steps.stopping import Monitored
from tllm.ops.unlearn.subjects.probing import Probes

_REPORTED_ROWS, _REPORTED_DRAWN = 1024, 128  # of a subject, the probes say more than its rows
_WATCHED_ROWS = 64
_WATCHED_SAMPLES, _HELD_SAMPLES, _HELD_REPLIES = 32, 48, 24
_HEADROOM = 0.97  # of the target, for weights that are saved in 16 bits


class Unlearning(TrainingMethod):
    def __init__(self, job: TrainingJob, request: UnlearnInputs) -> None:
        self._request, self._job, shape = request, job, job.checkpoint.architecture
        self._words = words = formatter(job)
        self._limit = _REPORTED_DRAWN if request.drawn.subjects else _REPORTED_ROWS
        self._forget, self._retain = words.examples(request.forget), words.examples(request.retain)
        self._replies = declining_rows(
            words, self._forget, request.settings.reply.strip(), request.drawn.subjects
        )
        self._taught = words.examples(request.taught, closed=True)
        self._reported = Rows("the forget set", words, request.forget, self._limit)
        self._holdout = Rows("the holdout set", words, request.holdout, self._limit)
        self._reported_retain = subsample(self._retain, self._limit)
        self._reference, pair = None, (request.forget, request.holdout)
        if request.reference:
            self._reference = Reference(request.reference, job.options, words, pair, self._limit)
        text = request.eval_text and evaluation_windows(
            request.eval_text, words.encoder, shape.context
        )
        self._text = list(map(running_text, text or []))
        recipe, dense = request.recipe, linear_layers(skeleton(job.checkpoint), shape)
        defaults = training_defaults(recipe, lora=bool(job.settings.rank))
        rows = len(self._forget)
        if request.earlier:  # a fine-tune's rows are mostly repeated as often as they need to be
            rows = max(len(self._retain), math.ceil(len(self._taught) / defaults.epochs))
        plan = make_plan(job.settings, defaults, shape, rows)
        self.plan = plan.confined(tuned_modules(recipe, shape, dense))
        # The reply is the owner's text, which a lineage never holds.
        own = request.settings.model_dump(exclude={"reply"}) | {"declines": bool(self._replies)}
        self.settings = own | asdict(recipe) | words.settings
        sets = (self._forget, self._retain, self._text, self._taught, self._replies.values())
        self.data = [*map(examples_digest, sets), request.earlier and request.earlier.weights_hash]
        # The two sets' gradients, and the weights of the best step so far.
        self.working_set = WorkingSet([*self._forget, *self._retain], vectors=3)
        if recipe.loss == "odds":
            self.working_set = whitened_working_set(self.working_set, recipe, shape)
        self.sizes = {"forget_examples": len(self._forget), "retain_examples": len(self._retain)}
        self.sizes |= request.drawn.details()
        is_banned = request.drawn.mentions
        covers = covered_by(request.forget, is_banned)
        self.lessons = Lessons(forgotten=request.forget, covers=covers, is_banned=is_banned)
        self._details: dict[str, Any] = {}
        self._headroom = 1 if weights_dtype(job.checkpoint, job.options) == "float32" else _HEADROOM

    def observe(self, model: Model) -> None:
        watched = 0 if self._text else _WATCHED_SAMPLES
        held = _HELD_SAMPLES if self._request.recipe.text_weight else 0
        if watched + held:
            log.info("Sampling ordinary text, to protect it.")
        samples = sampled_text(model, watched + held, 0) if watched + held else []
        replies = sampled_replies(model, _HELD_REPLIES, 0) if held and self._replies else []
        self._text = self._text or self._innocent(samples[:watched])
        self._held = self._innocent([*samples[watched:], *replies])
        self._probes = Probes(model, self._request.drawn, self._job.settings.chat)
        material = Material(self._forget, self._replies, self._retain, self._held, self._taught)
        self._steps = StepMaker(model, self._request, material, self.plan, self._job.options)

    def _innocent(self, samples: list[Example]) -> list[Example]:
        """Without those in which the model says what it is to forget, unless most of them do."""
        texts = [self._words.encoder.decode(example.tokens) for example in samples]
        quoting = set(touching(texts, self._request.forget))
        quoting.update(at for at, text in enumerate(texts) if self._request.drawn.mentions(text))
        found = [example for at, example in enumerate(samples) if at not in quoting]
        return found if len(found) >= min(4, len(samples)) else samples

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        forget = trainable.read(self._forget, task="Reading the forget set")
        retain = trainable.read(self._reported_retain, task="Reading the retain set")
        text = trainable.read(self._text, task="Reading ordinary text").log_probs
        forget_before, self._retain_before = map(
            probabilities, (forget.log_probs, retain.log_probs)
        )
        self._forget_before = subsample(forget_before, self._limit)
        # Stopping looks at a quarter of the text, and the report at the rest.
        self._text_before = loss_per_token(reported(text))
        watched = Monitored(
            retain=subsample(self._reported_retain, _WATCHED_ROWS),
            text=self._text[1::4],
            retain_probability=fmean(subsample(self._retain_before, _WATCHED_ROWS)),
            text_loss=loss_per_token(text[1::4]),
        )
        before = fmean(self._forget_before)
        target = self._details["forget_target"] = self._request.settings.target(before)
        log.info(f"Forget probability {before:.3f}; the target for each row is {target:.3f}.")
        steps = self._steps
        del self._steps  # its matrices go when training ends
        return steps.make(trainable, forget, target * self._headroom, watched, self._details)

    def own_drills(self) -> list[Drill]:
        retained = subsample(self._retain, _WATCHED_ROWS)
        aim = self._details["forget_target"] / self._request.recipe.margin
        return [
            Drill("ceiling", self._reported.examples, "probability", 0.9 * aim, 0.1 * aim),
            Drill("floor", retained, "probability", slack=0.02),
            Drill("say", subsample([*self._replies.values()], _WATCHED_ROWS), slack=0.1),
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
        probed, replies = self._probes.report(saved)
        estimates = {
            "forget_probability": mean_of(forget.probabilities),
            "forget_probability_before": mean_of(self._forget_before),
            "retain_probability": mean_of(retain),
            "retain_probability_before": mean_of(self._retain_before),
            "retain_kept": ratio_of(retain, self._retain_before),
        }
        estimates |= declined(saved, subsample([*self._replies.values()], self._limit)) | probed
        estimates |= privacy(saved, forget, self._holdout, self._reference)
        every = forget.probabilities
        if len(every) < len(self._forget):
            every = row_probabilities(saved, self._forget, "whole forget")
        outcome = Forgetting(self._request, self._details["forget_target"], self._forget, every)
        remembered = outcome.remembered
        metrics = values(estimates) | {
            "forget_probability_max": max(every),
            "rows_remembered": len(remembered),
            "perplexity_ratio": perplexity_ratio(self._text_before, loss_per_token(text)),
            "overlap": self._request.overlap,
        }
        ending = {key: log[-1][key] for key in ("stopped", "kept_step")}
        outcome.explain(metrics, **ending)
        details = ending | self._details | replies | uncertainty(estimates)
        return Findings(
            metrics,
            self._claims(estimates, metrics["perplexity_ratio"], outcome),
            details | ({"remembered": remembered} if remembered else {}),
            goals=outcome.goals(),
            retired=self.lessons.covers,
        )

    def _claims(self, estimates: Estimates, ratio: float, outcome: Forgetting) -> list[Claim]:
        stated = self._words.settings | {"limit": self._limit}
        claims = probability_claims(estimates, stated, goal_of(outcome.target), outcome.row_limit)
        if self._request.eval_text:  # the model's own samples may quote the forget set
            claims.append(perplexity_claim(ratio, self._text_before, len(self._text), {}))
        return claims
