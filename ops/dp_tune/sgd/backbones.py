"""A frozen model as a source of features, and how a linear head on them becomes a checkpoint."""

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.models.loading import load_model, load_tokenizer, skeleton
from tllm.ops.core.models.pretrained import load_pretrained
from tllm.ops.core.models.saving import changed_tensors
from tllm.ops.core.options import RunOptions
from tllm.ops.dp_tune.sgd.per_sample import refuse_mixing

# An added block whose attention is uniform puts the mean state at the first token. Its gain
# drowns that token's own state, and the pooler's keeps tanh in its linear range.
_MEAN_GAIN, _POOLER_GAIN = 2.0**10, 2.0**-6
# An encoder's classifier: the layer before its tanh, and the last. {} is the base's prefix.
_ENCODER_HEADS = {
    "bert": ("{}pooler.dense", "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
}


def check_classifier(checkpoint: Checkpoint) -> None:
    """The output must load in stock transformers as a classifier."""
    shape, config = checkpoint.architecture, copy.deepcopy(skeleton(checkpoint).config)
    if shape.is_encoder and shape.model_type not in _ENCODER_HEADS:
        raise InputError(f"dp-tune has no classifier for {shape.model_type}. Use BERT or RoBERTa.")
    if shape.is_encoder:
        return
    head = None
    if type(config) in AutoModelForSequenceClassification._model_mapping:
        with torch.device("meta"):
            head = getattr(AutoModelForSequenceClassification.from_config(config), "score", None)
    if head is None or head.bias is not None:
        raise InputError(
            f"transformers has no linear classifier for {shape.model_type} models. Use another "
            "model, or tune this one on text, without --labels."
        )


class Reader:
    """Texts as padded batches, tokenised and cut as a stock pipeline would."""

    def __init__(self, checkpoint: Checkpoint, window: int, batch_tokens: int) -> None:
        self._tokenizer, self._batch_tokens = load_tokenizer(checkpoint), batch_tokens
        self._limit = min(window, checkpoint.architecture.context)
        ends = (checkpoint.config.get("pad_token_id"), self._tokenizer.eos_token_id, 0)
        self.pad: int = next(token for token in ends if isinstance(token, int))

    def batches(self, texts: Sequence[str]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Which texts, their tokens and their mask."""
        encoded = self._tokenizer(
            list(texts), truncation=True, max_length=self._limit, split_special_tokens=True
        ).input_ids
        waiting = sorted(range(len(texts)), key=lambda index: -len(encoded[index]))
        while waiting:
            width = max(len(encoded[waiting[0]]), 1)
            count = max(self._batch_tokens // width, 1)
            batch, waiting = waiting[:count], waiting[count:]
            rows = [encoded[index] or [self.pad] for index in batch]
            ids = torch.tensor([row + [self.pad] * (width - len(row)) for row in rows])
            yield batch, ids, torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None]


def load_stock(kind: Any, checkpoint: Checkpoint, options: RunOptions) -> Any:
    spare = "pooler." if kind is AutoModel else None  # a backbone's pooler is replaced anyway
    name, device = str(checkpoint.folder), choose_device(options.device)
    return load_pretrained(kind, checkpoint.base_folder, name, device, spare, options.device_map)


class Backbone:
    """An encoder gives its normalised mean state. A causal model gives its last token's."""

    def __init__(self, checkpoint: Checkpoint, options: RunOptions) -> None:
        self._checkpoint, shape = checkpoint, checkpoint.architecture
        self._head = _ENCODER_HEADS[shape.model_type] if shape.is_encoder else ()
        self._merged: Mapping[str, Tensor] = {}
        if self._head:
            self._net = load_stock(AutoModel, checkpoint, options)
        else:
            refuse_mixing(model := load_model(checkpoint, options))
            self._net, self._merged = model.net.base_model, changed_tensors(model, checkpoint, {})

    @torch.no_grad()
    def features(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[texts, d], on the CPU."""
        ids, mask = ids.to(self._net.device), mask.to(self._net.device)
        states = self._net(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
        lengths = mask.sum(1).to(states.device)
        if not self._head:
            last: Tensor = states[range(len(ids)), lengths - 1].cpu()
            return last
        mean = torch.where(mask[..., None].to(states.device), states, 0).sum(1) / lengths[:, None]
        mixed = states[:, 0] + _MEAN_GAIN * mean
        return nn.functional.layer_norm(mixed, mixed.shape[1:]).cpu()

    def with_head(self, head: Tensor) -> tuple[Mapping[str, Tensor], dict[str, Any]]:
        """The tensors and config with which stock transformers gives features @ headᵀ."""
        classifiers: Any = AutoModelForSequenceClassification._model_mapping
        name = classifiers[type(skeleton(self._checkpoint).config)].__name__
        config: dict[str, Any] = {"architectures": [name]}
        if not self._head:
            return ChainMap({"score.weight": head}, self._merged), config  # type: ignore[arg-type]
        depth, width = self._checkpoint.architecture.depth, head.shape[1]
        stored = next(name for name in self._checkpoint.tensors if "encoder.layer.0." in name)
        prefix, eye = stored.partition("encoder.layer.")[0], torch.eye(width)
        block = {n: torch.zeros(p.shape) for n, p in self._net.encoder.layer[0].named_parameters()}
        block |= {name: torch.ones(width) for name in block if name.endswith("LayerNorm.weight")}
        block["attention.self.value.weight"] = eye
        block["attention.output.dense.weight"] = _MEAN_GAIN * eye
        tensors = {f"{prefix}encoder.layer.{depth}.{name}": value for name, value in block.items()}
        pooler, output = (name.format(prefix) for name in self._head)
        for name, weight in ((pooler, _POOLER_GAIN * eye), (output, head / _POOLER_GAIN)):
            tensors |= {f"{name}.weight": weight, f"{name}.bias": torch.zeros(len(weight))}
        return tensors, config | {"num_hidden_layers": depth + 1}
