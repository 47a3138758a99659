"""CoIPO: tolerance of noisy prompts (Yang et al., arXiv 2603.03314)."""

from tllm.ops.align.noise.job import tolerate_noise
from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

__all__ = [
    "KeepSettings",
    "NoiseSettings",
    "Result",
    "RunOptions",
    "TrainSettings",
    "tolerate_noise",
]
