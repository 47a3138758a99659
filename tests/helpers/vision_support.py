"""Tiny vision models, and pictures for them."""

import json

import numpy as np
import torch
import transformers as hf
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

from support import make_tokenizer
from tllm.ops.core.checkpoints.files import open_model_files
from tllm.ops.core.models.image_text import ImageText
from tllm.ops.steer.heads.trials import class_texts

SIDE = 28
COLOURS = {"red": (200, 0, 0), "blue": (0, 0, 200)}
SMALL = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1, "sample_size": 8}
PLAIN = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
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


def opened(folder):
    return ImageText(open_model_files(folder), torch.device("cpu"))


@torch.no_grad()
def planted_clip(folder):
    """A CLIP in which head 0 of layer 0 sees colour, and one head calls any white box blue."""
    net = image_text_net("clip")
    texts = class_texts(opened(save_image_text(net, folder)), ["red", "blue"], "{}")
    tower = net.vision_model
    for name, parameter in tower.named_parameters():
        parameter.fill_("norm" in name and name.endswith("weight"))
    # Dimensions 0 and 1 hold red minus blue, 2 and 3 green, and 4 and 5 steady the norms.
    patches = tower.embeddings.patch_embedding.weight
    patches[0, 0], patches[0, 2], patches[2, 1] = 1 / 16, -1 / 16, 1 / 16
    patches[1], patches[3] = -patches[0], -patches[2]
    tower.embeddings.position_embedding.weight[:, 4:6] = torch.tensor([2.0, -2.0])
    honest, reader = (layer.self_attn for layer in tower.encoder.layers)
    honest.v_proj.weight[0, 0], honest.out_proj.weight[6:8, 0] = 1, torch.tensor([1.0, -1.0])
    reader.q_proj.bias[8], reader.k_proj.weight[8, 2], reader.v_proj.weight[8, 2] = 40, 1, 1
    reader.v_proj.bias[8], reader.out_proj.weight[6:8, 8] = -0.08, torch.tensor([-6.0, 6.0])
    net.visual_projection.weight.zero_()[:, 6] = texts[0] - texts[1]
    return save_image_text(net, folder)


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


def unconditional(folder, seed, variance="fixed_small"):
    torch.manual_seed(seed)
    unet = UNet2DModel(out_channels=6 if "learned" in variance else 3, **SMALL, **PLAIN)
    DDPMPipeline(unet, DDPMScheduler(variance_type=variance)).save_pretrained(folder)
    return folder


LABELS = ["bag", "boot", "coat", "hat"]


def make_classifier(folder, kind, seed, labels=LABELS, depth=1):
    torch.manual_seed(seed)
    named = {"id2label": dict(enumerate(labels)), "initializer_range": 0.3}
    sizes = {"hidden_size": 16, "num_hidden_layers": depth, "num_attention_heads": 2}
    if kind == "text":
        config = hf.BertConfig(vocab_size=408, intermediate_size=16, **sizes, **named)
        hf.BertForSequenceClassification(config).save_pretrained(folder)
        tokenizer = make_tokenizer()
        tokenizer.pad_token = "</s>"
        tokenizer.save_pretrained(folder)
    else:
        side = 8 + 4 * (seed % 2)
        config = hf.ViTConfig(image_size=side, patch_size=4, intermediate_size=16, **sizes, **named)
        hf.ViTForImageClassification(config).save_pretrained(folder)
        stated = {
            "size": {"height": side, "width": side},
            "image_mean": [0.5] * 3,
            "image_std": [0.2] * 3,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    return folder
