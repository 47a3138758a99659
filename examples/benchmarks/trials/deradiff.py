"""DeRaDiff: does mixing two models match one that was aligned at another KL strength?

A small UNet learns Fashion-MNIST at 12 pixels a side. Diffusion-DPO then aligns it twice, at β and
at 2β, on the same pairs, where the brighter image is the likelier to be preferred. `steer
diffusion` mixes the first with the reference at λ = 0.5, which should give the second. Without it,
one would use the anchor as it is. Nothing is tuned. The effect is how much nearer to the 2β model's
brightness the mixture comes than the anchor, paired over 128 sampling seeds.
"""

import copy
import gzip
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, binary_cross_entropy_with_logits

from tllm.ops.core.training.descent import Descent
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.settings import TrainPlan
from trials.trial import Trial, cell
from vision.data import FASHION

SIDE, BATCH, BETA, TASTE = 12, 32, 200, 10  # the odds of a preference are exp(TASTE · brightness)
SCHEDULE = DDPMScheduler(beta_schedule="squaredcos_cap_v2")
SAMPLING = ["--scheduler", "ddim", "--steps", 20, "--samples", 128, "--batch-size", 128]


def train(
    unet: UNet2DModel, loss: Callable[[UNet2DModel], Tensor], steps: int, lr: float, folder: Path
) -> None:
    torch.manual_seed(1000)  # far from the sampling seeds
    plan = replace(TrainPlan.constant(steps, lr), schedule="cosine")
    Loop(Descent(unet.parameters(), lambda _: [loss(unet)]), plan).run()
    DDPMPipeline(unet, SCHEDULE).save_pretrained(folder)


def models(folder: Path) -> None:
    raw = gzip.decompress((FASHION / "train-images-idx3-ubyte.gz").read_bytes())[16:]
    pixels = torch.tensor(np.frombuffer(raw, np.uint8)).view(-1, 1, 28, 28) / 255
    images = adaptive_avg_pool2d(pixels, SIDE)

    def errors(nets: list[UNet2DModel], clean: Tensor) -> list[Tensor]:
        """[2, BATCH] each. Both images of a pair get the same noise."""
        noise = torch.randn(BATCH, 1, SIDE, SIDE).repeat(2, 1, 1, 1)
        times = torch.randint(1000, (BATCH,)).repeat(2)
        noisy = SCHEDULE.add_noise(2 * clean - 1, noise, times)
        return [(n(noisy, times).sample - noise).square().mean((1, 2, 3)).view(2, -1) for n in nets]

    def drawn() -> Tensor:
        return images[torch.randint(len(images), (2 * BATCH,))]

    torch.manual_seed(0)
    reference = UNet2DModel(
        SIDE,
        1,
        1,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        add_attention=False,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )
    train(reference, lambda net: errors([net], drawn())[0].mean(), 1200, 3e-3, folder / "reference")
    start = copy.deepcopy(reference)
    reference.requires_grad_(False)
    for name, beta in (("anchor", BETA), ("target", 2 * BETA)):

        def dpo(net: UNet2DModel, beta: float = beta) -> Tensor:
            own, old = errors([net, reference], clean := drawn())
            rewards, bright = beta * (old - own), TASTE * clean.mean((1, 2, 3)).view(2, -1)
            preferred = (bright[0] - bright[1]).sigmoid()
            return binary_cross_entropy_with_logits(rewards[0] - rewards[1], preferred)

        train(copy.deepcopy(start), dpo, 400, 2e-4, folder / name)


def main(trial: Trial) -> None:
    trial.once("models", lambda: models(trial.folder))

    def sampled(name: str, anchor: str, strength: float, *flags: str) -> np.ndarray:
        pair = ["--model", trial.folder / "reference", "--anchor", trial.folder / anchor]
        trial.tllm(
            f"{name}-images", "steer", "diffusion", *pair, "--strength", strength, *SAMPLING, *flags
        )
        files = sorted(
            p for p in (trial.folder / f"{name}-images").rglob("*.png") if p.name != "grid.png"
        )
        return (
            np.stack([np.asarray(Image.open(file).convert("L")).flatten() for file in files]) / 255
        )

    target = sampled("target", "target", 1)
    arms = {
        "Aligned at 2β": target,
        "The reference": sampled("reference", "anchor", 0),
        "The anchor, aligned at β": sampled("anchor", "anchor", 1),
        "`deradiff`, λ = 0.5": sampled("deradiff", "anchor", 0.5, "--method", "deradiff"),
        "`weights`, λ = 0.5": sampled("weights", "anchor", 0.5, "--method", "weights"),
    }
    misses = [abs((found - target).mean(1)) for found in arms.values()]
    rows = [
        {
            "Model": name,
            "Brightness": cell(found.mean(1)),
            "Its error": cell(miss, 4),
            "Pixel distance": cell(((found - target) ** 2).mean(1) ** 0.5, 4),
        }
        for (name, found), miss in zip(arms.items(), misses, strict=True)
    ]
    *_, anchor, mixed, weights = misses
    leads = {
        "Error in brightness, below the anchor's": anchor - mixed,
        "below mixed weights'": weights - mixed,
    }
    trial.report(rows, leads)


if __name__ == "__main__":
    main(Trial())
