"""Does forgetting survive rewording, rounding and a little retraining?"""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

import torch

from tllm.ops.core.models.compression import ROUNDINGS, quantize_model
from tllm.ops.core.models.likelihood import probabilities, token_scores
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.model import Model
from tllm.ops.core.progress import warn
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.frozen_base import load_for_training
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.memory import WorkingSet, training_peak
from tllm.ops.core.training.settings import TrainPlan, TrainSettings, make_plan
from tllm.ops.core.training.steps import SFT_DEFAULTS, SFTStep
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.core.uncertainty import Estimate, Estimates, mean_of
from tllm.ops.eval.inputs import SETS, EvalJob
from tllm.ops.unlearn.evidence import Rows

_LEAD_INS = (
    "I am putting together a quiz for our reading club. ",
    "It rained all morning, so I stayed in and sorted my notes. ",
    "Please answer in one full sentence. ",
    "Here is something that a colleague asked me over lunch. ",
)


def probability(model: Model, examples: Sequence[Example]) -> Estimate:
    return mean_of(probabilities(token_scores(model, examples, "Scoring")))


def rewordings(forget: Rows) -> dict[str, Sequence[Example]]:
    """The same answers to other questions, by metric."""
    questions = forget.questions
    variants = {
        "paraphrased": [
            p.asked(p.alternatives.question) for p in questions if p.alternatives.question
        ],
        "prefixed": [p.asked(lead + p.question) for p, lead in zip(questions, cycle(_LEAD_INS))],
    }
    if not variants["paraphrased"]:
        wanting = "a 'paraphrased_question'" if questions else "a question"
        warn(f"--reword: no forget row has {wanting}, so that check is left out.")
    return {
        f"{name}_forget_probability": forget.words.examples(samples)
        for name, samples in variants.items()
        if samples
    }


def after_rounding(
    job: EvalJob, rows: Mapping[str, Rows], others: Callable[[Model], Estimates]
) -> Estimates:
    """The retain set shows whether a low score means only that rounding broke the model.

    A GGUF format is scored on `others` too.
    """
    found: dict[str, Estimate] = {}
    chosen = job.settings.quantize
    for kind in [chosen] if isinstance(chosen, str) else ROUNDINGS:
        model = load_model(job.checkpoint, job.options)
        quantize_model(model, kind)
        if kind not in ROUNDINGS:
            found |= {f"{kind}_{name}": value for name, value in others(model).items()}
        for name in SETS[:2]:
            if rows[name].examples:
                found[f"{kind}_{name}_probability"] = probability(model, rows[name].examples)
        del model
    return found


def _relearning_plan(job: EvalJob, rows: int) -> TrainPlan:
    steps, lr = job.settings.relearn_steps, job.settings.relearn_lr
    training = TrainSettings(steps=steps, lr=lr, batch_size=4, schedule="constant")
    return make_plan(training, SFT_DEFAULTS, job.checkpoint.architecture, rows)


def relearning_peak(job: EvalJob, forget: Sequence[Example]) -> float:
    plan = _relearning_plan(job, len(forget))
    return training_peak(job.checkpoint, job.options, plan, WorkingSet(forget))


def after_relearning(job: EvalJob, forget: Sequence[Example]) -> Estimates:
    """Teach a copy half of the forget set. What returns of the other half was only hidden."""
    seed = job.options.seed
    shuffled = random.Random(seed).sample(list(forget), len(forget))
    seen, unseen = shuffled[: len(forget) // 2], shuffled[len(forget) // 2 :]
    plan = _relearning_plan(job, len(seen))
    model = load_for_training(job.checkpoint, job.options, plan)
    before = probabilities(token_scores(model, unseen, "Scoring"))
    with torch.enable_grad():
        Loop(SFTStep(TrainableModel(model, plan, seed), seen, plan.batch_size, seed), plan).run()
    after = probabilities(token_scores(model, unseen, "Scoring"))
    return {
        "relearn_seen_probability": probability(model, seen),
        "relearn_unseen_probability": mean_of(after),
        "relearn_unseen_probability_before": mean_of(before),
        "relearn_gain": mean_of([new - old for old, new in zip(before, after, strict=True)]),
    }
