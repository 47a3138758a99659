"""What a user can set about a masked model's training and decoding."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import check_choice, check_range

MaskedMethod = Literal["a2d", "refusal", "safe-only"]
Order = Literal["confidence", "left", "right", "random"]
ORDERS: tuple[Order, ...] = get_args(Order)
COMMAND = "align masked"
DEFAULT_MASKED_MODEL = "distilbert/distilbert-base-uncased"


@dataclass(frozen=True, kw_only=True)
class MaskedSettings:
    """Each field is the flag of the same name."""

    method: MaskedMethod = "a2d"
    mask_token: str | None = None
    shifted: bool | None = None
    false_refusals: float = 0.05
    eval_rows: int = 64
    decode_steps: int = 4

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(MaskedMethod))
        check_range(self, "false_refusals", above=0, most=1)
        check_range(self, "eval_rows", "decode_steps", least=2)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """Each field is the flag of `tllm generate` of the same name."""

    order: Order = "confidence"
    decode_steps: int = 8
    template: str | None = None
    monitor: bool = False
    early_reject: bool = False
    mask_token: str | None = None
    shifted: bool | None = None

    def __post_init__(self) -> None:
        check_choice("order", self.order, ORDERS)
        check_range(self, "decode_steps", least=1)
