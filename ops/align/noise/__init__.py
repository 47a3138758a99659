"""CoIPO: tolerance of noisy prompts (Yang et al., arXiv 2603.03314)."""

from typing import TYPE_CHECKING

from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

if TYPE_CHECKING:
    from tllm.ops.align.noise.job import tolerate_noise

__all__ = ["NoiseSettings", "Result", "RunOptions", "TrainSettings", "tolerate_noise"]
__getattr__ = from_job(__name__, __all__)
