"""A causal language model under private training: LoRA, or every weight."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.likelihood import loss_per_token, token_scores
from tllm.ops.core.models.loading import load_tokenizer
from tllm.ops.core.text.examples import Example, Formatter, Preview, running_text
from tllm.ops.core.text.seed_prompts import TEXT_STARTS
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.export import export, merged_weights
from tllm.ops.core.training.frozen_base import load_for_training
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.parameters import unfreeze
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.dp_tune.data import Unit
from tllm.ops.dp_tune.sgd.per_sample import (
    linear_gradients,
    own_gradient,
    refuse_mixing,
    share_a_pass,
)
from tllm.ops.dp_tune.sgd.per_sample_model import PerSampleGradModel

_LORA_RATE, _FULL_RATE, _WIDTH = 2e-3, 2e-4, 768  # at that width; Adam's best goes as 1 / width
_MOST_AT_ONCE = 64  # examples, each of which holds a whole gradient


def private_formatter(
    checkpoint: Checkpoint, chat: bool | None, window: int, preview: Preview | None = None
) -> Formatter:
    # Past its original length, LongRoPE rescales the whole batch, which would mix records.
    limit = checkpoint.config.get("original_max_position_embeddings")
    context = min(limit or checkpoint.architecture.context, checkpoint.architecture.context)
    return Formatter(
        Encoder(load_tokenizer(checkpoint)), context, chat=chat, window=window, preview=preview
    )


def all_examples(words: Formatter, units: Sequence[Unit]) -> Sequence[Example]:
    return words.examples([row.sample for unit in units for row in unit], closed=True)


def working_set(examples: Sequence[Example], units: int, plan: TrainPlan) -> WorkingSet:
    """Each example of a micro-batch has a gradient of its own, and the last batch's linger."""
    step = WorkingSet(examples, per_row=math.ceil(len(examples) / units))
    if not plan.lora_rank:
        return replace(step, vectors=6)
    at_once = step.tokens(plan)[0] / fmean(len(example.tokens) for example in examples)
    return replace(step, vectors=2 + 2 * min(at_once, _MOST_AT_ONCE))


class Causal(PerSampleGradModel):
    """A record's loss is the mean over its own tokens, however many windows it takes."""

    def __init__(self, job: TrainingJob, plan: TrainPlan) -> None:
        self._job, self._plan = job, plan
        self._words = private_formatter(job.checkpoint, job.settings.chat, job.settings.window)
        self._model = model = load_for_training(job.checkpoint, job.options, plan)
        refuse_mixing(model)
        self._merged = merged_weights(model, job.checkpoint)
        unfreeze(model.net, model.architecture, plan, job.options.seed)
        self._parameters = {n: p for n, p in model.net.named_parameters() if p.requires_grad}
        self.weights = [parameter.detach() for parameter in self._parameters.values()]
        owners = (name.removesuffix(".weight") for name in self._parameters)
        self._layers = list(map(model.net.get_submodule, owners)) if plan.lora_rank else []
        self._units: list[list[tuple[Example, float]]] = []
        self._batched = self._can_batch()

    def _can_batch(self) -> bool:
        """On public text, a shared pass must give an example its own gradient, and no other's."""
        model, layers = self._model, self._layers
        texts = (self._words.encoder.plain(text).ids * 2 for text in TEXT_STARTS[:3])
        first, *others = (running_text(ids[: model.traits.reach]) for ids in texts)
        if not layers or not share_a_pass(model, [first, *others]):
            return False
        try:
            one, other = (linear_gradients(model, [x, first], layers)[1] for x in others)
        except KeyError:  # text does not reach some layer, such as cross-attention
            return False
        slack = (1e-3 if model.net.dtype == torch.float32 else 0.2) * one.norm()
        if not (one - other).norm() <= slack:
            raise InputError(
                "A layer of this model mixes the records of a batch, so clipping would not bound "
                "a record's effect. Use --full, which runs them one at a time."
            )
        alone = own_gradient(model, first, list(self._parameters.values()))[0]
        return bool((one - alone).norm() <= slack)

    def load(self, units: Sequence[Unit]) -> None:
        self._units = []
        for unit in units:
            records = [self._words.examples([row.sample], closed=True) for row in unit]
            shares = [1 / sum(len(e.scored) for e in record) / len(unit) for record in records]
            pairs = zip(records, shares, strict=True)
            self._units.append([(example, share) for record, share in pairs for example in record])

    def gradients(self, units: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        carried: tuple[int, Tensor] | None = None  # a unit can span micro-batches
        for batch in self._micro_batches(units):
            owners, examples, shares = zip(*batch, strict=True)
            rows = self._example_gradients(examples)
            rows *= rows.new_tensor(shares)[:, None]
            distinct = list(dict.fromkeys(owners))
            if len(distinct) < len(owners):
                rows = torch.stack(
                    [p.sum(0) for p in rows.split(list(map(owners.count, distinct)))]
                )
            if carried and carried[0] == distinct[0]:
                rows[0] += carried[1]
            elif carried:
                yield [carried[0]], carried[1][None]
            carried = distinct[-1], rows[-1].clone()
            if len(distinct) > 1:
                yield distinct[:-1], rows[:-1]
        if carried:
            yield [carried[0]], carried[1][None]

    def _micro_batches(self, units: Sequence[int]) -> Iterator[list[tuple[int, Example, float]]]:
        """Like lengths go together, and a unit's examples stay in a row."""
        most = _MOST_AT_ONCE if self._batched else 1
        batch: list[tuple[int, Example, float]] = []
        tokens = 0
        for unit in sorted(units, key=lambda unit: len(self._units[unit][0][0].tokens)):
            for example, share in self._units[unit]:
                tokens += len(example.tokens)
                if batch and (tokens > self._plan.micro_batch_tokens or len(batch) == most):
                    yield batch
                    batch, tokens = [], len(example.tokens)
                batch.append((unit, example, share))
        if batch:
            yield batch

    def _example_gradients(self, examples: Sequence[Example]) -> Tensor:
        if not self._batched or not share_a_pass(self._model, examples):
            parameters = list(self._parameters.values())
            return torch.cat([own_gradient(self._model, e, parameters) for e in examples])
        rows = linear_gradients(self._model, examples, self._layers)
        if len(examples) > 1 and not rows.sum().isfinite():  # a NaN spreads through attention
            return torch.cat([self._example_gradients([example]) for example in examples])
        return rows

    def score(self, units: Sequence[Unit]) -> float:
        examples = all_examples(self._words, units)
        return loss_per_token(token_scores(self._model, examples, "Scoring public rows"))

    def save(self, folder: Path) -> float:
        tuned = {name: parameter.detach() for name, parameter in self._parameters.items()}
        return export(self._job, self._plan, tuned, self._merged, folder)

    def default_rate(self, steps: int) -> float:
        rate = _LORA_RATE if self._layers else _FULL_RATE
        return rate * min(_WIDTH / self._model.architecture.width, 2)
