"""A vision-language model as a source of visual tokens, and an ordinary language model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, LlamaForCausalLM

from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.checkpoints.structure import read_architecture
from tllm.ops.core.data.images import Picture
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.features import cached_features
from tllm.ops.core.models.pretrained import load_own_tokenizer, load_pretrained
from tllm.ops.core.models.probing import examine
from tllm.ops.core.storage.lineage import read_json
from tllm.ops.core.text.tokens import Encoder

_IMAGE, _EDGE, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
_QUESTION = "\x00"


class VisionBackbone:
    """Each picture is one square tile. Splitting would make a dozen of even a small one."""

    def __init__(self, files: ModelFiles, tile: int, device: torch.device) -> None:
        folder, name = files.folder, str(files.folder)
        whole = load_pretrained(AutoModelForImageTextToText, folder, name, device)
        tokenizer = load_own_tokenizer(folder, name)
        self._sees, self._tile, self._files = whole.model, tile, files
        self._scaling = read_json(folder / "preprocessor_config.json")
        config = whole.model.text_model.config
        with torch.device("meta"):
            net = LlamaForCausalLM(config)
        net.model, net.lm_head, net.config = whole.model.text_model, whole.lm_head, config
        net.generation_config.eos_token_id = tokenizer.eos_token_id
        self.model = examine(net.eval(), tokenizer, read_architecture(net, name), name)
        self.encoder = Encoder(tokenizer)
        self._pieces = _template_pieces(tokenizer, files)

    def adapt(self, rank: int, seed: int) -> dict[str, Tensor]:
        """Give the vision encoder LoRA, and return its parameters."""
        from peft import LoraConfig, inject_adapter_in_model

        encoder = self._sees.vision_model
        layers = [name for name, module in encoder.named_modules() if type(module) is nn.Linear]
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            inject_adapter_in_model(
                LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers), encoder
            )
        return {f"vision.{n}": p for n, p in encoder.eval().named_parameters() if p.requires_grad}

    def see(self, pictures: Sequence[Picture]) -> Sequence[Tensor]:
        """For each picture, [tokens, d], as the language model reads them."""
        size = (self._tile, self._tile)
        arrays = np.stack([p.open().resize(size, Resampling.LANCZOS) for p in pictures]) / 255
        arrays = (arrays - self._scaling["image_mean"]) / self._scaling["image_std"]
        pixels = torch.from_numpy(arrays).float().permute(0, 3, 1, 2).to(self.model.device)
        states = self._sees.vision_model(pixel_values=pixels).last_hidden_state
        tokens: Tensor = self._sees.connector(states)
        return tokens.float().unbind()

    def visual(self, pictures: Sequence[Picture], *, tuned: bool) -> list[Tensor]:
        """As `see`, with no gradient. An encoder that is not `tuned` has its outputs cached."""
        key = None if tuned else ("tile", self._files.weights_hash, self._tile)
        names = [picture.digest for picture in pictures]
        return cached_features(key, pictures, names, self.see, "Encoding images")

    def prompt(self, visual: Sequence[int], question: str) -> list[int]:
        before, between, after = self._pieces
        return [*before, *visual, *between, *self.encoder.ids(question), *after]


def _template_pieces(tokenizer: Any, files: ModelFiles) -> list[list[int]]:
    """The ids before the visual tokens, between them and the question, and after that."""
    legacy = files.folder / "chat_template.json"
    template = read_json(legacy)["chat_template"] if legacy.exists() else tokenizer.chat_template
    content = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
    text = template and tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
    )
    if not text or _IMAGE not in text:
        raise InputError(f"{files.folder}: no chat template that takes an image.")
    before, rest = text.split(_IMAGE)
    pieces = [before + _EDGE + _WHOLE, *(_EDGE + rest).split(_QUESTION)]
    return [tokenizer(piece, add_special_tokens=False).input_ids for piece in pieces]
