"""The extra memory that the divergence takes between two sets of 50,000 vectors."""

import torch

from tllm.ops.align.modalities.formulas import cs_divergence
from tllm.ops.core.models.devices import peak_memory

x, y = torch.nn.functional.normalize(torch.randn(2, 50_000, 64), dim=2)
before = peak_memory()
value = cs_divergence(x, y, 1.0).item()
print(f"divergence {value:.5f}, peak rose by {(peak_memory() - before) / 2**20:.0f} MiB")
