"""What a user can set about sampling between a reference and its anchors."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import InputError, check_choice, check_range

Method = Literal["deradiff", "weights"]
Scheduler = Literal["own", "ddim"]


@dataclass(frozen=True, kw_only=True)
class DiffusionSettings:
    """Each field is the flag of the same name."""

    strength: tuple[float, ...] = ()
    sweep: tuple[float, ...] = ()
    method: Method = "deradiff"
    scheduler: Scheduler = "own"
    steps: int = 50
    samples: int = 4
    batch_size: int = 8
    guidance: float | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        check_choice("scheduler", self.scheduler, get_args(Scheduler))
        check_range(self, "steps", "samples", "batch_size", "size", least=1)
        check_range(self, "guidance", least=0)
        if not all(map(math.isfinite, (*self.strength, *self.sweep))):
            raise InputError("--strength and --sweep must be finite numbers.")

    def points(self, anchors: int) -> list[tuple[float, ...]]:
        """Each anchor's λ, for each setting to sample. A sweep always has the reference's."""
        if len(self.strength) not in {0, anchors}:
            raise InputError(f"Give --strength once for each --anchor: {anchors} time(s).")
        strengths = self.strength or (1 / anchors,) * anchors
        factors = sorted({0.0, *self.sweep}) if self.sweep else [1.0]
        return [tuple(factor * strength for strength in strengths) for factor in factors]
