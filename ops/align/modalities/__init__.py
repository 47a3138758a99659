"""CS-Aligner: close the gap between image and text embeddings (Yin et al., arXiv 2502.17028)."""

from typing import TYPE_CHECKING

from tllm.ops.align.modalities.settings import ModalitySettings
from tllm.ops.core.exports import from_job
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result

if TYPE_CHECKING:
    from tllm.ops.align.modalities.job import align_modalities, embed, retrieve

__all__ = ["ModalitySettings", "Result", "RunOptions", "align_modalities", "embed", "retrieve"]
__getattr__ = from_job(__name__, __all__)
