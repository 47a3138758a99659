"""Scores from checkpoints: exp(-mean loss) on each user type's text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.models.likelihood import token_scores
from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import Sample, subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.settings import DEFAULT_WINDOW

Texts = Mapping[str, Sequence[Sample]]  # by user type


@dataclass(frozen=True)
class Ruler:
    """Loss is taken a token if all models share a tokenizer, and otherwise a byte."""

    unit: str
    limit: int
    chat: bool | None = None
    window: int = DEFAULT_WINDOW

    def examples(self, source: Checkpoint, texts: Texts) -> list[Sequence[Example]]:
        encoder, context = Encoder(load_tokenizer(source)), source.architecture.context
        words = Formatter(encoder, context, chat=self.chat, window=self.window)
        return [words.examples(samples) for samples in texts.values()]

    def size(self, model: Model, examples: Sequence[Example]) -> int:
        if self.unit == "token":
            return sum(len(example.scored) for example in examples)
        return sum(len(model.tokenizer.decode(example.labels).encode()) for example in examples)

    def scores(self, model: Model, examples: Sequence[Sequence[Example]]) -> list[float]:
        parts = [subsample(rows, self.limit) for rows in examples]
        sums = [torch.cat(token_scores(model, rows, "Scoring")).sum().item() for rows in parts]
        return [math.exp(s / self.size(model, rows)) for s, rows in zip(sums, parts, strict=True)]

    def measure(self, source: Checkpoint, options: RunOptions, *parts: Texts) -> list[list[float]]:
        """One model's scores on each part."""
        examples, model = (
            [self.examples(source, part) for part in parts],
            load_model(source, options),
        )
        return [self.scores(model, part) for part in examples]


def choose_unit(sources: Sequence[Checkpoint], options: RunOptions) -> str:
    for source in sources:
        check_loadable(source, options)
    first, *others = (load_tokenizer(source).get_vocab() for source in sources)
    return "token" if all(other == first for other in others) else "byte"
