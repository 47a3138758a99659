"""A topic's direction, from states with it and without it."""

import torch
from torch import Tensor

from tllm.ops.steer.settings import Estimator


def estimate(method: Estimator, positive: Tensor, negative: Tensor, seed: int = 0) -> Tensor:
    """[n, d], [m, d] -> [d]. Rows are paired, but for UMS `negative` is unrelated text.

    The natural gradient takes only its length from here, which is PCMS's.
    """
    mean = positive.mean(0) - negative.mean(0)
    if method == "ilcs":
        return positive[0] - negative[0]
    if method == "pca":
        # Uncentred: centring would remove the very mean that is sought.
        axis: Tensor = torch.linalg.svd(positive - negative, full_matrices=False).Vh[0]
        return axis * (axis @ mean)
    if method == "random":
        noise = torch.randn(len(mean), generator=torch.Generator().manual_seed(seed))
        scaled: Tensor = noise * mean.norm() / noise.norm()
        return scaled
    return mean
