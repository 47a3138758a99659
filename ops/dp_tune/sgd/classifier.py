"""A bias-free linear head on frozen features, under private training."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.models.saving import save_checkpoint
from tllm.ops.core.progress import progress
from tllm.ops.core.text.seed_prompts import REQUESTS, TEXT_STARTS
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.dp_tune.data import Unit
from tllm.ops.dp_tune.sgd.backbones import Backbone, Reader, load_stock
from tllm.ops.dp_tune.sgd.per_sample_model import Factors, PerSampleGradModel

_WANDER = 2.0  # learning rate times √steps: how far Adam lets noise carry each weight
_UNITS_AT_ONCE = 256


def _reader(job: TrainingJob, checkpoint: Checkpoint) -> Reader:
    return Reader(checkpoint, job.settings.window, job.settings.micro_batch_tokens)


class Classifier(PerSampleGradModel):
    """Features lose the direction that public sentences share, and then have unit length."""

    def __init__(self, job: TrainingJob, labels: Sequence[str]) -> None:
        self._job, self._labels = job, {label: index for index, label in enumerate(labels)}
        self._reader = _reader(job, job.checkpoint)
        self._backbone = Backbone(job.checkpoint, job.options)
        public = self._raw([*TEXT_STARTS, *REQUESTS])
        common = nn.functional.normalize(public.mean(0), dim=0)
        self._projection = torch.eye(len(common)) - common.outer(common)
        self._length = (public @ self._projection).norm(dim=1).median()
        self.weights = [torch.zeros(len(labels), len(common))]
        self._features = self._targets = torch.empty(0)
        self._rows: list[range] = []

    def _raw(self, texts: Sequence[str]) -> Tensor:
        found: dict[int, Tensor] = {}
        for batch, ids, mask in self._reader.batches(texts):
            found.update(zip(batch, self._backbone.features(ids, mask), strict=True))
        return torch.stack([found[index] for index in range(len(texts))])

    def _encode(self, units: Sequence[Unit]) -> tuple[Tensor, Tensor]:
        parts = []
        with progress("Reading", len(units)) as advance:  # how many rows there are is private
            for start in range(0, len(units), 4 * _UNITS_AT_ONCE):
                some = units[start : start + 4 * _UNITS_AT_ONCE]
                parts.append(self._raw([row.sample.text for unit in some for row in unit]))
                advance(len(some))
        targets = [self._labels[str(row.label)] for unit in units for row in unit]
        features = nn.functional.normalize(torch.cat(parts) @ self._projection, dim=1)
        return features.nan_to_num(0, 0, 0), torch.tensor(targets)

    def load(self, units: Sequence[Unit]) -> None:
        self._features, self._targets = self._encode(units)
        self._rows = []
        for unit in units:
            start = self._rows[-1].stop if self._rows else 0
            self._rows.append(range(start, start + len(unit)))

    def _errors(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A row's gradient is the outer product of these two."""
        features = self._features[list(rows)]
        errors = (features @ self.weights[0].T).softmax(1)
        errors[range(len(rows)), self._targets[list(rows)]] -= 1
        return errors, features

    def gradients(self, units: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        for start in range(0, len(units), _UNITS_AT_ONCE):
            some = list(units[start : start + _UNITS_AT_ONCE])
            factors = (self._errors(self._rows[unit]) for unit in some)
            yield some, torch.stack([(e.T @ x).flatten() / len(x) for e, x in factors])

    def clipped_sum(self, units: Sequence[int], factors: Factors) -> Tensor:
        """An outer product's norm is the product of norms, so lone rows need no gradient each."""
        lone = [self._rows[unit][0] for unit in units if len(self._rows[unit]) == 1]
        errors, features = self._errors(lone)
        scaled = errors * factors(errors.norm(dim=1) * features.norm(dim=1))[:, None]
        rest = super().clipped_sum([unit for unit in units if len(self._rows[unit]) > 1], factors)
        total: Tensor = rest + (scaled.T @ features).flatten()
        return total

    def score(self, units: Sequence[Unit]) -> float:
        features, targets = self._encode(units)
        return float(((features @ self.weights[0].T).argmax(1) != targets).float().mean())

    def save(self, folder: Path) -> float:
        # Leaving a text's own length in scales all of its logits alike, and keeps their order.
        tensors, config = self._backbone.with_head(
            self.weights[0] @ self._projection / self._length
        )
        config |= {
            "id2label": {str(index): label for label, index in self._labels.items()},
            "label2id": self._labels,
            "problem_type": "single_label_classification",
            "pad_token_id": self._reader.pad,
        }
        source, dtype = self._job.checkpoint, self._job.options.dtype
        save_checkpoint(source, {}, folder, dtype, unrounded=tensors, config=config)
        return 1.0

    def default_rate(self, steps: int) -> float:
        return _WANDER / math.sqrt(steps)


@torch.no_grad()
def correct(job: TrainingJob, saved: Checkpoint, units: Sequence[Unit]) -> list[float]:
    """For each row, 1 if stock transformers gives its label."""
    net = load_stock(AutoModelForSequenceClassification, saved, job.options)
    rows, found = [row for unit in units for row in unit], []
    for batch, ids, mask in _reader(job, saved).batches([row.sample.text for row in rows]):
        logits = net(input_ids=ids.to(net.device), attention_mask=mask.long().to(net.device)).logits
        said = (net.config.id2label[index] for index in logits.argmax(1).tolist())
        found += [float(label == rows[i].label) for i, label in zip(batch, said, strict=True)]
    return found
