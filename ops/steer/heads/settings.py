"""What a user can set about finding the heads that read."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import InputError, check_choice, check_range
from tllm.ops.core.options import HeadMode

Ranking = Literal["attention", "gradient"]
DEFAULT_IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"
DEFAULT_TEMPLATE = "a photo of a {}."


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    """Each field is the flag of the same name. None takes the model's default."""

    ranking: Ranking | None = None
    mode: HeadMode | None = None
    template: str = DEFAULT_TEMPLATE
    budget: float = 0.01
    patience: int = 10
    first_layer: int | None = None
    ranking_images: int = 32
    baselines: bool = True

    def __post_init__(self) -> None:
        check_choice("ranking", self.ranking or "attention", get_args(Ranking))
        check_choice("mode", self.mode or "whole", get_args(HeadMode))
        check_range(self, "budget", least=0, most=1)
        check_range(self, "patience", "ranking_images", least=1)
        check_range(self, "first_layer", least=0)
        if "{}" not in self.template:
            raise InputError("--template needs {} where the class's name goes.")
