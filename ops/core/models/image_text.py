"""A loaded CLIP or SigLIP, whose image tower can be run a block at a time, with heads gated."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from tllm.ops.core.checkpoints.circuits import Head, read_circuit
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.data.images import Image
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.pretrained import (
    load_image_processor,
    load_own_tokenizer,
    load_pretrained,
)
from tllm.ops.core.options import HeadMode


def _gate(gates: Tensor, mode: HeadMode, _: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    heads = inputs[0].unflatten(2, (len(gates), -1))
    first = torch.arange(heads.shape[1], device=heads.device) == 0
    gated = {"cls": first, "spatial": ~first, "whole": first | ~first}[mode]
    return ((heads * torch.where(gated[:, None], gates.to(heads), 1)[..., None]).flatten(2),)


class ImageText:
    """The model's own circuit, if it has one, is always applied."""

    def __init__(self, files: ModelFiles, device: torch.device) -> None:
        folder, name = files.folder, str(files.folder)
        self.net, self.device = load_pretrained(AutoModel, folder, name, device), device
        self._processor = load_image_processor(folder, name)
        self._tokenizer = load_own_tokenizer(folder, name)
        self.has_cls = files.config["model_type"] == "clip"
        self._tower = self.net.vision_model
        self.blocks = list(self._tower.encoder.layers)
        self.heads: int = self.net.config.vision_config.num_attention_heads
        self.patch: int = self.net.config.vision_config.patch_size
        self._applied = ExitStack()
        if circuit := read_circuit(files):
            if any(
                not (0 <= a < len(self.blocks) and 0 <= b < self.heads) for a, b in circuit.heads
            ):
                raise InputError(f"{folder}: its circuit names a head that the model lacks.")
            self._applied.enter_context(self.gated(self.gates(circuit.heads), circuit.mode))

    def gates(self, off: Sequence[Head] = ()) -> Tensor:
        """[layers, heads]."""
        gates = torch.ones(len(self.blocks), self.heads)
        for head in off:
            gates[head] = 0
        return gates

    @contextmanager
    def gated(self, gates: Tensor, mode: HeadMode) -> Iterator[None]:
        with ExitStack() as stack:
            for block, row in zip(self.blocks, gates, strict=True):
                if gates.requires_grad or (row != 1).any():
                    hook = partial(_gate, row, mode)
                    stack.enter_context(block.self_attn.out_proj.register_forward_pre_hook(hook))
            yield

    def framed(self, image: Image) -> Image:
        """Resized and cropped as the model will see it."""
        from PIL.Image import fromarray

        plain = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
        values = self._processor(image, **plain).pixel_values[0]
        return fromarray(np.asarray(values).transpose(1, 2, 0).round().astype(np.uint8))

    def enter(self, framed: Sequence[Image]) -> Tensor:
        """What the first block reads: [images, positions, d]."""
        plain = {"do_resize": False, "return_tensors": "pt"}
        plain |= {"do_center_crop": False} if self.has_cls else {}
        pixels = self._processor(list(framed), **plain).pixel_values
        states: Tensor = self._tower.embeddings(pixels.to(self.device))
        return self._tower.pre_layrnorm(states) if self.has_cls else states

    def advance(self, states: Tensor, start: int = 0, end: int | None = None) -> Tensor:
        states = states.to(self.device)
        for block in self.blocks[start:end]:
            states = block(states, None)
        return states

    def pooled(self, states: Tensor) -> Tensor:
        """Unit embeddings, from the last block's output."""
        if self.has_cls:
            return normalize(self.image_tokens(states[:, :1])[:, 0])
        return normalize(self._tower.head(self.image_tokens(states)))

    def image_tokens(self, states: Tensor) -> Tensor:
        normed: Tensor = self._tower.post_layernorm(states)
        return self.net.visual_projection(normed) if self.has_cls else normed

    def texts(self, texts: Sequence[str]) -> tuple[Tensor, list[Tensor]]:
        """Unit embeddings, and each text's tokens."""
        longest = self.net.config.text_config.max_position_embeddings
        # SigLIP was trained on lower case, padded to its full length, with no mask.
        inputs = self._tokenizer(
            [text.lower() for text in texts],
            padding="longest" if self.has_cls else "max_length",
            padding_side="right",
            max_length=longest,
            truncation=True,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.device)
        mask = inputs.attention_mask
        found = self.net.get_text_features(inputs.input_ids, mask if self.has_cls else None)
        project = self.net.text_projection if self.has_cls else self.net.text_model.head
        tokens = project(found.last_hidden_state)
        return normalize(found.pooler_output), [
            x[m.bool()] for x, m in zip(tokens, mask, strict=True)
        ]
