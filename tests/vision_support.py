"""Tiny vision models, and pictures for them."""

import json

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

from support import make_tokenizer

SIDE = 28
COLOURS = {"red": (200, 0, 0), "blue": (0, 0, 200)}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4}
_VISION = _TOWER | {"num_hidden_layers": 2, "image_size": SIDE, "patch_size": 4}
_TEXT = _TOWER | {"num_hidden_layers": 1, "vocab_size": 408, "max_position_embeddings": 64}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_TEMPLATE = (
    "{% for m in messages %}<s>{% for c in m.content %}{{ c.text or '<image>' }}{% endfor %}"
    "</s>{% endfor %}Answer:"
)


def colour_folders(folder, count=10):
    """A folder for each colour, of pictures that differ a little."""
    chance = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.array(colour) + chance.integers(0, 30, (SIDE, SIDE, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def _save(net, folder, processor, tokenizer):
    net.save_pretrained(folder)
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(folder)
    scaling = {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | scaling))
    return folder


def image_text_net(kind):
    torch.manual_seed(0)
    extra = {"projection_dim": 16} if kind == "clip" else {}
    text = _TEXT | {"eos_token_id": 2}  # so that CLIP pools at a text's highest id
    return AutoModel.from_config(
        AutoConfig.for_model(kind, text_config=text, vision_config=_VISION, **extra)
    )


def save_image_text(net, folder):
    processor = {
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": SIDE, "width": SIDE},
    }
    if net.config.model_type == "clip":
        processor = {"image_processor_type": "CLIPImageProcessor", "size": SIDE, "crop_size": SIDE}
    return _save(net, folder, processor, make_tokenizer())


def make_vlm(folder):
    torch.manual_seed(0)
    text = _TEXT | {"model_type": "llama", "max_position_embeddings": 160, "initializer_range": 0.3}
    vision = _VISION | {"image_size": 16, "initializer_range": 0.3}
    config = AutoConfig.for_model(
        "idefics3",
        text_config=text,
        vision_config=vision,
        image_token_id=400,
        pad_token_id=1,
        initializer_range=0.3,
    )
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(
        ["<image>", "<fake_token_around_image>", "<global-img>"], special_tokens=True
    )
    tokenizer.chat_template = _TEMPLATE
    net = AutoModelForImageTextToText.from_config(config)
    # In so few dimensions, a short row of the frozen head could never be the likeliest.
    net.lm_head.weight.data = 3 * torch.nn.functional.normalize(net.lm_head.weight.data)
    return _save(net, folder, {}, tokenizer)
