"""vision.diffusion anchor FOLDER: tune the CIFAR-10 model on the brighter of its own samples.
vision.diffusion speed FOLDER: time a mixed step against a stock one.
"""

import sys
import time
from pathlib import Path

import torch
from diffusers import DDIMScheduler, DDPMPipeline

from tllm.ops.core.training.descent import Descent
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.steer.diffusion.mixing import MixedDenoiser
from tllm.ops.steer.diffusion.sources import open_source

reference = open_source("google/ddpm-cifar10-32", whole=True).folder
pipeline, folder = DDPMPipeline.from_pretrained(reference), Path(sys.argv[2])
torch.manual_seed(1000)  # far from the sweep's seeds


def anchor() -> None:
    quick = DDPMPipeline(pipeline.unet, DDIMScheduler.from_config(pipeline.scheduler.config))
    images = quick(batch_size=40, num_inference_steps=8, output_type="pt").images * 2 - 1
    bright = images[images.mean((1, 2, 3)).topk(8).indices]

    def losses(_: int) -> list[torch.Tensor]:
        noise, times = torch.randn_like(bright), torch.randint(1000, (len(bright),))
        found = pipeline.unet(pipeline.scheduler.add_noise(bright, noise, times), times).sample
        return [(found - noise).square().mean()]

    Loop(Descent(pipeline.unet.parameters(), losses), TrainPlan.constant(30, 1e-5)).run()
    pipeline.save_pretrained(folder)


@torch.no_grad()
def speed() -> None:
    forwards = [pipeline.unet.forward, DDPMPipeline.from_pretrained(folder).unet.forward]
    arms = {"stock": forwards[0], "mixed": MixedDenoiser(forwards, [0.5], pipeline.scheduler)}
    sample, times = torch.randn(4, 3, 32, 32), {name: [] for name in arms}
    for _ in range(8):
        for name, forward in arms.items():
            started = time.perf_counter()
            pipeline.scheduler.step(forward(sample, 500).sample, 500, sample)
            times[name].append(time.perf_counter() - started)
    stock, mixed = (sorted(found)[len(found) // 2] for found in times.values())
    print(f"stock {stock:.3f} s, mixed {mixed:.3f} s, ratio {mixed / stock:.2f}")


{"anchor": anchor, "speed": speed}[sys.argv[1]]()
