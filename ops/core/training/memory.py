"""The memory that training takes: weights, optimiser state, activations and logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.lifecycle.memory import Footprint
from tllm.ops.core.options import RunOptions
from tllm.ops.core.ranks import wants_sharding
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.training.frozen_base import base_type, is_streamed, quantised_size
from tllm.ops.core.training.parameters import tuned_layers
from tllm.ops.core.training.settings import TrainPlan

_NF4_BYTES = 0.52  # of a weight, with its share of the scales


@dataclass(frozen=True)
class WorkingSet:
    """What a method's step holds."""

    examples: Sequence[Example] = ()  # like those that it reads; with none, full micro-batches
    per_row: int = 1  # examples that it reads for each row of a batch
    vectors: float = 1  # gradients and other copies of the tuned values, beside Adam's two
    logits: int = 3  # copies of a micro-batch's: the softmax, and two gradients
    models: int = 1  # that it holds at once
    others: Sequence[Checkpoint] = ()  # models that it reads at another time

    def step_tokens(self, plan: TrainPlan) -> float:
        """About how many a step reads."""
        lengths = [len(example.tokens) for example in subsample(self.examples, 256)]
        rows = min(plan.batch_size * self.per_row, len(self.examples) * self.per_row)
        return rows * fmean(lengths) if lengths else plan.micro_batch_tokens

    def tokens(self, plan: TrainPlan) -> tuple[int, int]:
        """In the largest micro-batch: all, and those that are scored."""
        if not self.examples:
            return plan.micro_batch_tokens, plan.micro_batch_tokens
        counts = [(len(example.tokens), len(example.scored)) for example in self.examples]
        total, scored = map(sum, zip(*counts, strict=True))
        batch = total * min(plan.batch_size * self.per_row / len(counts), self.per_row)
        parts = ranks.world_size() * math.ceil(batch / plan.micro_batch_tokens / ranks.world_size())
        tokens = max(math.ceil(batch / parts), max(counts)[0])
        return tokens, math.ceil(tokens * scored / total)


def tuned_size(model: Footprint, plan: TrainPlan) -> int:
    if not (plan.lora_rank or plan.modules):
        return model.parameters
    layers = tuned_layers(model.net, model.shape, plan)
    shapes = [model.net.get_submodule(name).weight.shape for name in layers]
    return sum(plan.lora_rank * sum(shape) or math.prod(shape) for shape in shapes)


def training_peak(
    source: Checkpoint,
    options: RunOptions,
    plan: TrainPlan,
    step: WorkingSet,
    *,
    checkpointing: bool = False,
) -> float:
    """The most bytes in loading, training and scoring."""
    base = plan.base_dtype
    model = Footprint(source, options, base_type(options, plan))
    weights, loading = float(model.weights), float(model.loading)
    if base == "nf4":
        weights -= (model.itemsize - _NF4_BYTES) * quantised_size(source)
        loading = weights + model.mapped
    tuned, (tokens, scored) = tuned_size(model, plan), step.tokens(plan)
    held = weights + 4 * tuned * (bool(plan.lora_rank) + 2 + step.vectors)
    if model.autocasts and model.itemsize == 4 and base != "nf4":
        held += 2 * model.parameters  # autocast's copy in 16 bits
    # Beside states in 16 bits, norms keep float32 ones, and each LoRA a copy of its input.
    kept: float = tokens * (3 if model.autocasts or model.itemsize == 2 else 4) * sum(model.states)
    if checkpointing:
        kept = kept / len(model.blocks) + 4 * tokens * model.shape.width * len(model.blocks)
    shards = ranks.world_size() if wants_sharding() else 1
    training = held / shards + kept + step.logits * model.logits(scored)
    saved = Footprint(source, options)
    scoring = saved.streaming if is_streamed(source, options, base) else saved.reading
    others = (Footprint(other, options).reading(tokens) for other in step.others)
    return max(loading, training, scoring(tokens), *others) + (step.models - 1) * weights
