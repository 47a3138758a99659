import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DDPMScheduler,
    DiffusionPipeline,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close
from transformers import CLIPTextModel

from support import make_tokenizer, tllm
from tllm.ops.core.errors import InputError
from tllm.ops.steer.diffusion.mixing import MixedDenoiser, gaussian_product
from vision_support import PLAIN, SMALL, image_text_net, unconditional


def text_to_image(folder, seed):
    tokenizer, text = make_tokenizer(), CLIPTextModel(image_text_net("clip").config.text_config)
    tokenizer.pad_token, tokenizer.model_max_length = "</s>", 16
    vae = AutoencoderKL(**SMALL)
    torch.manual_seed(seed)
    unet = UNet2DConditionModel(cross_attention_dim=16, attention_head_dim=2, **SMALL, **PLAIN)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (vae, text, tokenizer, unet, scheduler, None, None)
    StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("spread", "wanted"), [(1, (1, 0.9999)), (0.25, (1.3326, 0.4630))])
def test_the_gaussian_cases(spread, wanted):
    scheduler = DDPMScheduler(variance_type="fixed_large", clip_sample=False)

    def ideal(mean, variance):
        def predict(x, t):
            level = scheduler.alphas_cumprod[t].double()
            return (
                (1 - level).sqrt() * (x - level.sqrt() * mean) / (level * variance + 1 - level),
            )

        return predict

    mixed, mean, variance = MixedDenoiser([ideal(0, 1), ideal(2, spread)], [0.5], scheduler), 0, 1
    for t in range(999, -1, -1):  # every step is linear, so two points and one draw show all of it
        x = torch.tensor([mean, mean + 1], dtype=torch.float64)[:, None]
        twins = [torch.Generator().manual_seed(0) for _ in range(3)]
        moved = scheduler.step(mixed(x, t)[0], t, x, generator=twins[:2]).prev_sample[:, 0]
        noise = float(scheduler.betas[t]) * (t > 0)
        mean = float(moved[0] - noise**0.5 * torch.randn(1, 1, generator=twins[2], dtype=x.dtype))
        variance = float(moved[1] - moved[0]) ** 2 * variance + noise
    assert (mean, variance) == pytest.approx(wanted, abs=1e-3)


@given(st.floats(0, 1), st.floats(0.3, 2), st.floats(0.3, 2))
def test_the_step_matches_numerical_integration(strength, first, second):
    x = np.linspace(-20, 20, 20_001)
    density = np.exp(
        -(1 - strength) * (x + 1) ** 2 / 2 / first - strength * (x - 2) ** 2 / 2 / second
    )
    mean = np.average(x, weights=density)
    shares, logs = gaussian_product(
        torch.tensor([1 - strength, strength]), torch.tensor([first, second]).log()
    )
    assert float(2 * shares[1] - shares[0]) == pytest.approx(mean, abs=1e-4)
    assert float(logs.exp()) == pytest.approx(
        np.average((x - mean) ** 2, weights=density), abs=1e-4
    )


@pytest.mark.parametrize("kind", ["learned", "learned_range"])
def test_learned_variances_give_the_product_of_the_two_stock_steps(kind):
    scheduler = DDPMScheduler(variance_type=kind, clip_sample=False)
    scheduler.set_timesteps(4)
    x, outputs = torch.randn(1, 1, 50), 0.1 + torch.rand(2, 1, 2, 50)

    def moments(output):
        draws = [torch.Generator().manual_seed(seed) for seed in (0, 1, 0, 1)]
        a, b = (scheduler.step(output, 250, x, generator=g).prev_sample.double() for g in draws[:2])
        za, zb = (torch.randn(x.shape, generator=g).double() for g in draws[2:])
        return a - za * (a - b) / (za - zb), ((a - b) / (za - zb)) ** 2

    (m1, v1), (m2, v2) = map(moments, outputs)
    mixed = MixedDenoiser([lambda *_, o=o: (o,) for o in outputs], [0.3], scheduler)
    variance = 1 / (0.7 / v1 + 0.3 / v2)
    wanted = (variance * (0.7 * m1 / v1 + 0.3 * m2 / v2), variance)
    assert_close(moments(mixed(x, 250)[0]), wanted, atol=2e-3, rtol=2e-3)
    with pytest.raises(InputError, match="no valid mixture"):
        MixedDenoiser(mixed.forwards, [50], scheduler)(x, 250)


@pytest.mark.parametrize("kind", ["fixed_small", "learned_range", "text"])
def test_the_ends_of_a_sweep_are_the_stock_pipelines(tmp_path, kind):
    pair = [
        text_to_image(tmp_path / name, seed)
        if kind == "text"
        else unconditional(tmp_path / name, seed, kind)
        for seed, name in enumerate("ab")
    ]
    prompt = {"prompt": "a harp", "guidance_scale": 3} if kind == "text" else {}
    flags = ["--sweep", "0.5,1", "--steps", 3, "--samples", 2, "--reward", "brightness"]
    flags += ["--prompt", "a harp", "--guidance", 3] if prompt else []
    ran = tllm(
        "steer",
        "diffusion",
        "--model",
        pair[0],
        "--anchor",
        pair[1],
        *flags,
        "--out",
        tmp_path / "out",
    )
    assert ran.status == 0, ran.stderr
    for strength, folder in enumerate(pair):
        chance = torch.Generator().manual_seed(1)
        (wanted,) = DiffusionPipeline.from_pretrained(folder)(
            generator=chance, num_inference_steps=3, **prompt
        ).images
        found = Image.open(tmp_path / f"out/strength-{strength}-1.png")
        assert np.abs(np.asarray(found, int) - np.asarray(wanted, int)).max() <= 1
    none, half, whole = (row["distance"] for row in ran.result["details"]["table"])
    assert none == 0 < half < whole


def test_two_anchors_share_the_weight(tmp_path):
    a, b = (unconditional(tmp_path / name, seed) for seed, name in enumerate("ab"))

    def reward(*flags):
        start = ["steer", "diffusion", "--model", a, "--steps", 2, "--reward", "brightness"]
        return tllm(*start, *flags, "--out", tmp_path / "out", "--force").result["metrics"][
            "reward"
        ]

    one = reward("--anchor", b, "--strength", 0.5)
    split = ["--anchor", b, "--anchor", b / "unet", "--strength", 0.2, "--strength", 0.3]
    assert reward(*split) == pytest.approx(one, abs=1e-4)
    ends = [reward("--anchor", b, "--method", method) for method in ("weights", "deradiff")]
    assert ends[0] == pytest.approx(ends[1], abs=1e-4) != one


def test_mismatches_are_refused_before_sampling(tiny, tmp_path):
    reference = unconditional(tmp_path / "a", 0)
    file = shutil.copytree(reference, tmp_path / "b") / "scheduler/scheduler_config.json"
    start, config = (
        ["steer", "diffusion", "--model", reference, "--anchor"],
        json.loads(file.read_text()),
    )
    for change, cause in (
        ({"beta_end": 0.03}, "noise schedule"),
        ({"prediction_type": "sample"}, "prediction type"),
    ):
        file.write_text(json.dumps(config | change))
        ran = tllm(*start, tmp_path / "b")
        assert (ran.status, cause in ran.stderr) == (2, True)
    assert "not a diffusers pipeline" in tllm(*start, tiny()).stderr
    assert "takes no --prompt" in tllm(*start, reference, "--prompt", "a harp").stderr


def test_weights_are_mixed_by_default_only_between_models_that_are_near(tmp_path):
    reference, flags = unconditional(tmp_path / "reference", 0), ["--steps", 1, "--samples", 1]
    for scale, strength, wanted in (
        (1.01, 0.5, "weights"),
        (1.03, 0.5, "deradiff"),
        (1.01, 2, "deradiff"),
    ):
        pipeline = DiffusionPipeline.from_pretrained(reference)
        for weight in pipeline.unet.parameters():
            weight.data *= scale
        pipeline.save_pretrained(anchor := tmp_path / f"{scale}-{strength}")
        pair = ["--model", reference, "--anchor", anchor, "--strength", strength]
        ran = tllm("steer", "diffusion", *pair, *flags, "--out", tmp_path / "out", "--force")
        assert ran.result["details"]["method"] == wanted
