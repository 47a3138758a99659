"""What a user can set about finding the heads that read."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from tllm.ops.core.errors import InputError
from tllm.ops.core.options import HeadMode
from tllm.ops.core.settings import Settings, Share

Ranking = Literal["attention", "gradient"]
DEFAULT_IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"
DEFAULT_TEMPLATE = "a photo of a {}."


class HeadSettings(Settings):
    """How heads are ranked and chosen. None takes the model's default."""

    ranking: Ranking | None = None
    """How heads are scored. Default: attention for CLIP, gradient for SigLIP."""
    mode: HeadMode | None = None
    """Which positions a head is ablated at. Default: whole, which stock loaders get too."""
    template: str = DEFAULT_TEMPLATE
    """The text that stands for a class."""
    budget: Share = 0.01
    """The clean accuracy that may be lost."""
    patience: PositiveInt = 10
    """Stop after this many useless heads."""
    first_layer: NonNegativeInt | None = None
    """The lowest layer to search. Default: the middle one."""
    ranking_images: PositiveInt = 32
    """Images that score the heads."""
    baselines: bool = True
    """Measure the baselines beside it."""

    def check(self) -> None:
        if "{}" not in self.template:
            raise InputError("--template needs {} where the class's name goes.")
