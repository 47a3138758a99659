"""A loaded model of any kind, as a function from queries to outputs that other models share."""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
)

from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.likelihood import token_scores
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import PACK_NODES, batches, pack
from tllm.ops.core.models.pretrained import load_own_tokenizer, load_pretrained
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.progress import listening, silent
from tllm.ops.core.storage.lineage import read_json
from tllm.ops.core.text.examples import running_text
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.fingerprint.key import ANSWER_TOKENS
from tllm.ops.fingerprint.subjects import ModelSource

Queries = TypeVar("Queries", list[str], Tensor)  # images are [n, channels, height, width] in 0..1
BATCH = 32
_PRACTICE_ROWS, _PRACTICE_TOKENS = 8, 16


@dataclass(frozen=True)
class Outputs:
    scores: Tensor  # [queries, names]: log-probabilities, less their mean
    answers: list[str]  # what a black box would show


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)


class ModelProbe(ABC, Generic[Queries]):
    """`names` are a causal model's next words, or a classifier's labels."""

    net: Any

    @abstractmethod
    def scores(self, queries: Queries) -> Tensor: ...

    @abstractmethod
    def outputs(self, queries: Queries) -> Outputs: ...

    @abstractmethod
    def practice(self, queries: Queries, steps: int, seed: int) -> Callable[[int], Tensor]:
        """A loss for each step of a short fine-tune, on data that the model makes up itself."""

    @property
    def body(self) -> nn.Module:
        """What pruning and rounding change."""
        body: nn.Module = self.net
        return body

    def clone(self) -> Self:
        twin = copy.copy(self)
        twin.net = copy.deepcopy(self.net)
        return twin


class CausalProbe(ModelProbe[list[str]]):
    def __init__(self, model: Model, names: Sequence[str]) -> None:
        self.net, self._encoder = model.net, Encoder(model.tokenizer)
        self._shell = replace(model, net=None)
        # A word of several tokens is read at its first.
        skipped = len(self._encoder.ids("a"))
        self._tokens = torch.tensor([self._encoder.ids(f"a {name}")[skipped] for name in names])

    @property
    def _model(self) -> Model:
        return replace(self._shell, net=self.net)

    @property
    def body(self) -> nn.Module:
        return nn.ModuleList(self._model.blocks)

    def _encode(self, queries: list[str], room: int) -> list[list[int]]:
        most = max(self._shell.architecture.context - room, 1)
        return [self._encoder.plain(query).ids[-most:] for query in queries]

    def scores(self, queries: list[str]) -> Tensor:
        model, prompts = self._model, self._encode(queries, ANSWER_TOKENS)
        found = torch.empty(len(prompts), len(self._tokens))
        for batch in batches(prompts, PACK_NODES):
            tree = pack([prompts[index] for index in batch])
            final = final_states(model, tree)[[path[-1] for path in tree.paths]]
            found[batch] = model.logits(final, self._tokens).cpu()
        return centred(found)

    def outputs(self, queries: list[str]) -> Outputs:
        prompts = self._encode(queries, ANSWER_TOKENS)
        answers = generate(self._model, prompts, Sampling(ANSWER_TOKENS), batch_size=4 * BATCH)
        return Outputs(
            self.scores(queries), list(map(self._encoder.continuation, prompts, answers))
        )

    def loss(self, texts: Sequence[str]) -> float:
        """In nats for all of them, so that tokenizers play no part."""
        examples = [running_text(tokens) for tokens in self._encode(list(texts), 0)]
        with listening(silent):
            return -sum(float(x.sum()) for x in token_scores(self._model, examples, "Scoring"))

    def practice(self, queries: list[str], steps: int, seed: int) -> Callable[[int], Tensor]:
        chosen = random.Random(seed).choices(queries, k=steps * _PRACTICE_ROWS)
        prompts = self._encode(chosen, _PRACTICE_TOKENS)
        sampling = Sampling(_PRACTICE_TOKENS, temperature=1.0, stop_at_end=False)
        noise = torch.Generator().manual_seed(seed)
        answers = generate(self._model, prompts, sampling, batch_size=4 * BATCH, generator=noise)
        texts = [(p + a)[-_PRACTICE_TOKENS - 1 :] for p, a in zip(prompts, answers, strict=True)]

        def loss(step: int) -> Tensor:
            tokens = torch.tensor(texts[step::steps], device=self.net.device)
            logits = self.net(tokens[:, :-1]).logits.flatten(0, 1)
            return nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())

        return loss


class _Classifier(ModelProbe[Queries]):
    def __init__(self, net: Any, labels: Sequence[str], names: Sequence[str]) -> None:
        places = {label: at for at, label in enumerate(labels)}
        self.net, self._names, self._order = net, names, [places[name] for name in names]

    @abstractmethod
    def _logits(self, queries: Queries) -> Tensor: ...

    def scores(self, queries: Queries) -> Tensor:
        parts = [self._logits(queries[at : at + BATCH]) for at in range(0, len(queries), BATCH)]
        return centred(torch.cat(parts).float().cpu()[:, self._order])

    def outputs(self, queries: Queries) -> Outputs:
        scores = self.scores(queries)
        return Outputs(scores, [self._names[at] for at in scores.argmax(1)])

    def practice(self, queries: Queries, steps: int, seed: int) -> Callable[[int], Tensor]:
        rows = queries[: steps * _PRACTICE_ROWS]
        chances = (self.scores(rows) / 2).softmax(1)
        labels = chances.multinomial(1, generator=torch.Generator().manual_seed(seed))[:, 0]

        def loss(step: int) -> Tensor:
            part = slice(step % len(rows), None, steps)
            return nn.functional.cross_entropy(self.scores(rows[part]), labels[part])

        return loss


class TextProbe(_Classifier[list[str]]):
    tokenizer: Any

    def _logits(self, queries: list[str]) -> Tensor:
        # Without a padding token, a decoder's classifier cannot find each row's end.
        if self.net.config.pad_token_id is None or self.tokenizer.pad_token is None:
            parts = [[query] for query in queries]
        else:
            parts = [queries]
        inputs = (
            self.tokenizer(part, padding=len(part) > 1, truncation=True, return_tensors="pt")
            for part in parts
        )
        return torch.cat([self.net(**batch.to(self.net.device)).logits for batch in inputs])


class ImageProbe(_Classifier[Tensor]):
    """Its own resizing and normalising, which gradients pass through. It does not crop."""

    def __init__(self, net: Any, subject: ModelSource, names: Sequence[str]) -> None:
        super().__init__(net, subject.labels, names)
        path = subject.folder / "preprocessor_config.json"
        stated = read_json(path) if path.exists() else {}
        size = stated.get("crop_size") or stated.get("size") or getattr(net.config, "image_size", 0)
        if isinstance(size, dict):
            size = [size.get(side, size.get("shortest_edge")) for side in ("height", "width")]
        sides = size if isinstance(size, list | tuple) else [size, size]
        if not all(isinstance(side, int) and side > 0 for side in sides):
            raise InputError(f"{path} must give the images' size. Save the image processor too.")
        self.shape = (getattr(net.config, "num_channels", 3), *sides)
        stated = stated if stated.get("do_normalize", True) else {}
        self._mean, self._deviation = (
            torch.tensor(stated.get(name, usual)).reshape(-1, 1, 1)[: self.shape[0]]
            for name, usual in (("image_mean", 0.0), ("image_std", 1.0))
        )

    def _logits(self, queries: Tensor) -> Tensor:
        channels, *sides = self.shape
        if queries.shape[1] != channels:
            queries = queries.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        if list(queries.shape[2:]) != sides:
            queries = nn.functional.interpolate(queries, sides, mode="bilinear", antialias=True)
        pixels = (queries - self._mean) / self._deviation
        logits: Tensor = self.net(pixel_values=pixels.to(self.net.device)).logits
        return logits


def load_probe(subject: ModelSource, names: Sequence[str], options: RunOptions) -> ModelProbe[Any]:
    if subject.checkpoint:
        return CausalProbe(load_model(subject.checkpoint, options.replace(dtype="float32")), names)
    text, device = subject.kind == "text-classifier", choose_device(options.device)
    kind: Any = AutoModelForSequenceClassification if text else AutoModelForImageClassification
    net = load_pretrained(
        kind, subject.folder, subject.name, device, device_map=options.device_map, fast=False
    )
    if not text:
        return ImageProbe(net, subject, names)
    probe = TextProbe(net, subject.labels, names)
    probe.tokenizer = load_own_tokenizer(subject.folder, subject.name)
    return probe
