"""Frozen encoders. Each item becomes its unit embedding followed by its unit tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, normalize
from transformers import AutoModel

from tllm.ops.core.checkpoints.circuits import IMAGE_TEXT_TYPES, read_circuit
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.data.images import Picture
from tllm.ops.core.models.features import cached_features
from tllm.ops.core.models.image_text import ImageText
from tllm.ops.core.models.pretrained import (
    load_image_processor,
    load_own_tokenizer,
    load_pretrained,
)
from tllm.ops.core.storage.lineage import read_json

_MOST_TOKENS = 32  # runs of neighbouring tokens are averaged down to this many


def _item(pooled: Tensor, tokens: Tensor) -> Tensor:
    few = adaptive_avg_pool1d(tokens.T, min(len(tokens), _MOST_TOKENS)).T
    return normalize(torch.cat([pooled[None], few]))


class FrozenEncoder:
    """The model loads only if something is missing from the cache."""

    def __init__(self, files: ModelFiles, device: torch.device, *, tokens: bool) -> None:
        self._files, self._device, self._rows = files, device, None if tokens else 1
        self._dual = files.config.get("model_type") in IMAGE_TEXT_TYPES
        self._place = (files.folder, str(files.folder))
        circuit, processing = read_circuit(files), files.folder / "preprocessor_config.json"
        self._identity = (
            files.weights_hash,
            circuit and circuit.model_dump(),
            processing.exists() and read_json(processing),
            tokens,
        )

    @cached_property
    def _net(self) -> Any:
        if self._dual:
            return ImageText(self._files, self._device)
        return load_pretrained(AutoModel, *self._place, self._device, optional="pooler.")

    @cached_property
    def _tokenizer(self) -> Any:
        return load_own_tokenizer(*self._place)

    @cached_property
    def _processor(self) -> Any:
        return load_image_processor(*self._place)

    def _images(self, pictures: Sequence[Picture]) -> list[Tensor]:
        net, opened = self._net, [picture.open() for picture in pictures]
        if self._dual:
            states = net.advance(net.enter(list(map(net.framed, opened))))
            pooled, tokens = net.pooled(states), net.image_tokens(states)[:, net.has_cls :]
        else:
            pixels = self._processor(opened, return_tensors="pt").pixel_values
            states = net(pixel_values=pixels.to(self._device)).last_hidden_state
            if states.dim() == 4:  # a convolutional map
                tokens = states.flatten(2).mT
                pooled = tokens.mean(1)
            else:
                pooled, tokens = states[:, 0], states[:, 1:]
        return [item[: self._rows] for item in map(_item, pooled, tokens)]

    def _texts(self, texts: Sequence[str]) -> list[Tensor]:
        if self._dual:
            pooled, tokens = self._net.texts(texts)
        else:
            tokenizer = self._tokenizer
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            longest = min(tokenizer.model_max_length, self._net.config.max_position_embeddings)
            inputs = tokenizer(
                list(texts),
                padding=True,
                padding_side="right",
                truncation=True,
                max_length=longest,
                return_tensors="pt",
            ).to(self._device)
            states, masks = self._net(**inputs).last_hidden_state, inputs.attention_mask.bool()
            tokens = [own[mask] for own, mask in zip(states, masks, strict=True)]
            pooled = [own.mean(0) for own in tokens]
        return [item[: self._rows] for item in map(_item, pooled, tokens)]

    def images(self, pictures: Sequence[Picture]) -> list[Tensor]:
        names = [picture.digest for picture in pictures]
        return cached_features(
            ("image", self._identity), pictures, names, self._images, "Encoding images"
        )

    def texts(self, texts: Sequence[str]) -> list[Tensor]:
        return cached_features(
            ("text", self._identity), texts, texts, self._texts, "Encoding texts"
        )
