"""What a user can set about a watermark."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import check_choice

PatternName = Literal[
    "list", "dict", "tuple", "str", "range", "print", "sorted", "enumerate", "open"
]
TriggerKind = Literal["optimised", "fixed"]
ALPHA = 0.001


@dataclass(frozen=True, kw_only=True)
class WatermarkSettings:
    """Each field is the flag of the same name."""

    pattern: PatternName | None = None  # an existing key's, or else list
    trigger: TriggerKind = "optimised"
    shadow: bool = True

    def __post_init__(self) -> None:
        check_choice("pattern", self.pattern or "list", get_args(PatternName))
        check_choice("trigger", self.trigger, get_args(TriggerKind))
