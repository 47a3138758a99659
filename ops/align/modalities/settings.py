"""What a user can set about aligning text embeddings with image embeddings."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from tllm.ops.core.settings import Settings

Method = Literal["cs", "infonce", "shift", "procrustes", "mmd"]
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class ModalitySettings(Settings):
    """How the adapter is fitted."""

    method: Method = "cs"
    """cs is CS-Aligner's Cauchy-Schwarz divergence; the others are baselines."""
    weight: NonNegativeFloat = 1.0
    """The weight of the InfoNCE loss. Lower closes the gap further, and costs recall."""
    sigma: PositiveFloat = 1.0
    """The kernel's width."""
    token_weight: NonNegativeFloat = 0.0
    """The weight of the divergence between an image's and its caption's tokens."""
    hidden: NonNegativeInt = 0
    """The width of a second layer; 0 keeps the adapter linear."""
    epochs: PositiveFloat = 25.0
    """Passes over the pairs."""
    lr: PositiveFloat = 3e-3
    """The learning rate."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Pairs in a step."""
    baselines: bool = True
    """Measure the baselines beside it."""
