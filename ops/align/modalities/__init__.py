"""CS-Aligner: close the gap between image and text embeddings (Yin et al., arXiv 2502.17028)."""

from tllm.ops.align.modalities.job import align_modalities, embed, retrieve
from tllm.ops.align.modalities.settings import ModalitySettings
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result

__all__ = ["ModalitySettings", "Result", "RunOptions", "align_modalities", "embed", "retrieve"]
