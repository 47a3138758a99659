"""What a user can set about fitting a profile."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError, check_choice, check_range

Estimator = Literal["pcms", "ums", "ilcs", "pca", "random"]
GateReads = Literal["nearest", "last"]
_DEPTHS = (0.5, 0.6, 0.7, 0.8, 0.9)


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    """Each field is the flag of the same name; None is chosen on held-out pairs."""

    method: Estimator = "pcms"
    budget: float = 0.16
    layer: int | None = None
    strength: float | None = None
    gate: bool = False
    gate_reads: GateReads = "nearest"
    chat: bool | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Estimator))
        check_choice("gate-reads", self.gate_reads, get_args(GateReads))
        check_range(self, "budget", "strength", above=0)
        check_range(self, "layer", least=0)

    def layers(self, shape: Architecture) -> list[int]:
        """The blocks to try."""
        if self.layer is None:
            return sorted({min(int(share * shape.depth), shape.depth - 1) for share in _DEPTHS})
        if self.layer >= shape.depth:
            raise InputError(f"--layer {self.layer}: the layers are 0 to {shape.depth - 1}.")
        return [self.layer]
