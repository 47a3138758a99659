"""What a user can set about teaching attribute tokens."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import check_choice, check_range

Method = Literal["atttok", "acc", "acm", "tokens", "text"]
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_QUESTION = "What is shown?"


@dataclass(frozen=True, kw_only=True)
class AttributeSettings:
    """Each field is the flag of the same name."""

    method: Method = "atttok"
    tile: int | None = None
    epochs: float = 3.0
    lr: float = 1e-3
    batch_size: int = 8
    lora_rank: int = 16
    balance: bool = True
    refit: bool = True
    baselines: bool = True

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        check_range(self, "tile", "epochs", "lr", "batch_size", "lora_rank", above=0)
