"""Make the learner that a task needs, and choose its clipping bound."""

from collections.abc import Sequence

import torch

from tllm.ops.core.text.ordinary import SPARED, UNSEEN
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.dp_tune.data import PrivateRow, Unit, label_list, task_of
from tllm.ops.dp_tune.settings import CLIP
from tllm.ops.dp_tune.sgd.causal import Causal
from tllm.ops.dp_tune.sgd.classifier import Classifier
from tllm.ops.dp_tune.sgd.clip_bound import ProxyStudy, is_drowned, study
from tllm.ops.dp_tune.sgd.per_sample_model import PerSampleGradModel


def training_plan(job: TrainingJob, steps: int, batch_size: int, lr: float = 0.0) -> TrainPlan:
    """A constant rate, since a spent budget can end a run early."""
    settings = job.settings
    return TrainPlan(
        steps=steps,
        lr=lr,
        batch_size=batch_size,
        schedule="constant",
        warmup_steps=0,
        weight_decay=0.0,
        max_grad_norm=0.0,
        lora_rank=settings.lora_rank or 0,
        modules=settings.modules,
        micro_batch_tokens=settings.micro_batch_tokens,
        base_dtype=settings.base_dtype,
    )


def make_private_model(
    job: TrainingJob, plan: TrainPlan, labels: Sequence[str]
) -> PerSampleGradModel:
    return Classifier(job, labels) if labels else Causal(job, plan)


def study_proxy(
    job: TrainingJob, plan: TrainPlan, proxy: Sequence[Unit], noise_multiplier: float
) -> ProxyStudy:
    """A classifier is studied on the proxy's own labels."""
    task = task_of(proxy)
    private_model = make_private_model(job, plan, label_list(proxy) if task == "classifier" else [])
    return study(private_model, proxy, task, plan, noise_multiplier)


def default_bound(model: PerSampleGradModel, plan: TrainPlan, noise_multiplier: float) -> float:
    """From the noise, and tllm's own text. That has no labels, so it cannot serve a classifier."""
    noise_energy = noise_multiplier**2 * model.size
    if not isinstance(model, Causal) or is_drowned(plan.batch_size, noise_energy):
        return CLIP
    units = [[PrivateRow(s)] for kinds in (SPARED, UNSEEN) for kind in kinds.values() for s in kind]
    start = [weight.clone() for weight in model.weights]
    found = study(model, units, "causal", plan, noise_multiplier)
    torch._foreach_copy_(model.weights, start)
    return found.clip
