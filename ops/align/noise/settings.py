"""What a user can set about noise and about the loss."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import InputError, check_choice, check_range

NoiseLoss = Literal["bounded", "published", "released", "consistency", "noisy-sft", "sft"]
KINDS = ("character", "word", "string", "clause")


@dataclass(frozen=True, kw_only=True)
class NoiseSettings:
    """Each field is the flag of the same name."""

    loss: NoiseLoss = "bounded"
    kinds: tuple[str, ...] = KINDS
    strength: float = 0.3
    protect: bool = True
    mu: float = 1.0
    cap: float = 5.0

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, get_args(NoiseLoss))
        if not self.kinds:
            raise InputError(f"--kinds is empty. Choose from: {', '.join(KINDS)}.")
        for kind in self.kinds:
            check_choice("kinds", kind, KINDS)
        check_range(self, "strength", above=0, most=1)
        check_range(self, "mu", "cap", least=0)

    @property
    def contrasts(self) -> bool:
        """Whether the loss needs a prompt from another task."""
        return self.loss in {"bounded", "published", "released"}
