"""Time a mixed step of the CIFAR-10 model against a stock one."""

import time

import torch
from diffusers import DDPMPipeline

from tllm.ops.steer.diffusion.mixing import MixedDenoiser
from tllm.ops.steer.diffusion.sources import open_source

folder = open_source("google/ddpm-cifar10-32", whole=True).folder
pipeline, anchor = (DDPMPipeline.from_pretrained(folder) for _ in range(2))
forwards = [pipeline.unet.forward, anchor.unet.forward]
arms = {"stock": forwards[0], "mixed": MixedDenoiser(forwards, [0.5], pipeline.scheduler)}
sample, times = torch.randn(4, 3, 32, 32), {name: [] for name in arms}
with torch.no_grad():
    for _ in range(8):
        for name, forward in arms.items():
            started = time.perf_counter()
            pipeline.scheduler.step(forward(sample, 500).sample, 500, sample)
            times[name].append(time.perf_counter() - started)
stock, mixed = (sorted(found)[len(found) // 2] for found in times.values())
print(f"stock {stock:.3f} s, mixed {mixed:.3f} s, ratio {mixed / stock:.2f}")
