"""Get a checkpoint ready to serve: calibrate it, and turn it into fixed-point words."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.generation.decoding import end_tokens
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import RunOptions
from tllm.ops.mpc_infer.program.calibrating import measure
from tllm.ops.mpc_infer.program.calibration import Calibration, cache_calibration
from tllm.ops.mpc_infer.program.choosing import choose_plan
from tllm.ops.mpc_infer.program.folding import Folded, fold
from tllm.ops.mpc_infer.program.plan import ATTENTION, RESIDUAL, ROTATION, Layout, Plan, fractions
from tllm.ops.mpc_infer.program.tracing import trace
from tllm.ops.mpc_infer.program.transformer import curves
from tllm.ops.mpc_infer.services.vocabulary import pack_tokenizer
from tllm.ops.mpc_infer.settings import ServeSettings


@dataclass(frozen=True)
class Owned:
    plan: Plan
    tensors: dict[str, Tensor]  # matrices, biases, the prefix's cache, public tables, the tokenizer
    end_tokens: list[int]


def load_folded(checkpoint: Checkpoint, options: RunOptions) -> tuple[Model, Folded]:
    model = load_model(checkpoint, options.replace(device="cpu", device_map=None))
    return model, fold(model)


def calibrated(
    checkpoint: Checkpoint, options: RunOptions, corpus: Sequence[str] = ()
) -> tuple[Calibration, Layout]:
    model, folded = load_folded(checkpoint, options)
    return measure(model, folded, checkpoint.weights_hash, corpus, options.seed), folded.layout


def _fixed(values: Tensor, fraction: int) -> Tensor:
    return (values * 2.0**fraction).round_().to(torch.int64, memory_format=torch.contiguous_format)


def quantise(folded: Folded, prefix: list[int]) -> dict[str, Tensor]:
    """It empties `folded` as it goes, to save memory."""
    cached = trace(folded, prefix).cached
    tensors = {f"{i}.prefix": _fixed(rows, ATTENTION) for i, rows in enumerate(cached)}
    for name in folded.layout.matrices:
        (weight, bias), (before, after) = folded.matrices.pop(name), fractions(name)
        tensors |= {name: _fixed(weight, after - before), f"{name}.bias": _fixed(bias, after)}
    name, fraction = ("rotation", ROTATION) if folded.layout.llama else ("positions", RESIDUAL)
    tensors[name] = _fixed(folded.positions, fraction)
    return tensors | {name: t for c in curves(folded.layout) for name, t in c.tables().items()}


def prepare(
    checkpoint: Checkpoint,
    settings: ServeSettings,
    options: RunOptions,
    calibration: Calibration | None,
) -> Owned:
    model, folded = load_folded(checkpoint, options)
    if calibration is None:
        calibration = measure(model, folded, checkpoint.weights_hash, seed=options.seed)
        cache_calibration(checkpoint, calibration)
    plan = choose_plan(folded.layout, calibration, settings)
    tokenizer, ends = pack_tokenizer(model.tokenizer), sorted(end_tokens(model))
    del model
    return Owned(plan, quantise(folded, plan.prefix) | {"tokenizer": tokenizer}, ends)
