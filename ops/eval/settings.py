"""What a user can set about an evaluation."""

from dataclasses import dataclass

from tllm.ops.core.errors import check_range
from tllm.ops.core.training.settings import DEFAULT_WINDOW


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    """Each field is the flag of the same name. See docs/eval.md."""

    limit: int | None = None
    rouge: bool = True
    relearn: bool = False
    relearn_steps: int = 10
    relearn_lr: float | None = None
    quantize: bool = False
    reword: bool = False
    window: int = DEFAULT_WINDOW
    chat: bool | None = None

    def __post_init__(self) -> None:
        check_range(self, "limit", "relearn_steps", "relearn_lr", above=0)
        check_range(self, "window", above=7)
