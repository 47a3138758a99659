"""Time a GPT-2 LoRA step three ways, and check the gradients: dp_tune.speed DATA

Every way runs the same 16 records of 64 tokens, with rank-8 LoRA on all linear layers, and Adam.
tllm's private step includes secure noise and the ledger; Opacus's has ordinary noise.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from transformers import AutoModelForCausalLM

from inputs import wikitext
from tllm.ops.core.options import RunOptions
from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.core.text.examples import Example, running_text
from tllm.ops.core.training.frozen_base import load_for_training
from tllm.ops.core.training.job import open_job
from tllm.ops.core.training.parameters import unfreeze
from tllm.ops.core.training.run import formatter
from tllm.ops.core.training.steps import cross_entropy
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.dp_tune import PrivacySettings
from tllm.ops.dp_tune.budget.ledger import LedgerEntry, read_ledger
from tllm.ops.dp_tune.sgd.causal import Causal
from tllm.ops.dp_tune.sgd.mechanism import DPSGDStep, Mechanism
from tllm.ops.dp_tune.sgd.tasks import training_plan

MODEL, RECORDS, TOKENS, TURNS = "openai-community/gpt2", 16, 64, 5


def stock_losses(net: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    logits = net(ids[:, :-1]).logits.flatten(0, 1)
    losses = torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")
    return losses.view(len(ids), -1).mean(1)


def adam_step(
    weights: list[torch.Tensor], gradient: Callable[[], list[torch.Tensor]]
) -> Callable[[], None]:
    adam = torch.optim.AdamW(weights, 1e-4, fused=True)

    def step() -> None:
        for weight, part in zip(weights, gradient(), strict=True):
            weight.grad = part
        adam.step()
        adam.zero_grad()

    return step


def main(data: Path, scratch: Path) -> None:
    settings, options = PrivacySettings(epsilon=1).training, RunOptions(device="cpu")
    job = open_job(MODEL, scratch / "out", (), settings, options, force=False, resume=False)
    plan, text = training_plan(job, 1, RECORDS), wikitext(data)[:20_000]
    ids = torch.tensor(formatter(job).encoder.ids(text)[: RECORDS * TOKENS]).view(RECORDS, TOKENS)
    examples: list[Example] = list(map(running_text, ids.tolist()))

    private_model = Causal(job, plan)
    private_model._units = [[(example, 1 / (TOKENS - 1))] for example in examples]
    net = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    unfreeze(net.requires_grad_(False), job.checkpoint.architecture, plan, 0)
    tuned = [parameter for parameter in net.parameters() if parameter.requires_grad]
    for parameter, weight in zip(tuned, private_model.weights, strict=True):
        parameter.data.copy_(weight.normal_(std=0.01))
    ours, error = torch.cat([rows for _, rows in private_model.gradients(range(RECORDS))]), 0.0
    for row, own in zip(ids, ours, strict=True):
        parts = torch.autograd.grad(stock_losses(net, row[None]).sum(), tuned)
        error = max(error, float((torch.cat([p.flatten() for p in parts]) - own).abs().max()))

    entry = LedgerEntry(run="", sample_rate=1, noise_multiplier=1, private=True)
    charge = partial(read_ledger(scratch / "ledger", "record").charge, entry)
    train_step = DPSGDStep(
        private_model, Mechanism(RECORDS, RECORDS, 1, SecureRandom(), charge, 99), 1.0
    )
    trainable = TrainableModel(load_for_training(job.checkpoint, job.options, plan), plan, 0)
    wrapped = GradSampleModule(net.train(), strict=False)
    optimiser = DPOptimizer(
        torch.optim.AdamW(tuned, 1e-4, fused=True),
        noise_multiplier=1,
        max_grad_norm=1,
        expected_batch_size=RECORDS,
    )

    def opacus_step() -> None:
        stock_losses(wrapped, ids).mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    steps = {
        "plain": adam_step(
            trainable.weights, lambda: trainable.gradient(examples, cross_entropy(examples))[1]
        ),
        "private": adam_step(private_model.weights, lambda: train_step.gradient(0)[0]),
        "opacus": opacus_step,
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(TURNS + 1):  # the first turn warms up
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            times[name].append(round(time.perf_counter() - started, 2))
    medians = {name: median(found[1:]) for name, found in times.items()}
    print(json.dumps({"gradient_error": error, "median_seconds": medians, "seconds": times}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
