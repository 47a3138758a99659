"""What a user can set about fitting a profile."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveFloat

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Flag, Place, Settings

Estimator = Literal["natural", "pcms", "ums", "ilcs", "pca", "random"]
GateReads = Literal["nearest", "last"]
Profiles = Annotated[Sequence[Place], Flag("FILE", name="profile", stdin="upstream")]
Strengths = Annotated[Sequence[float], Flag(name="strength")]
Topics = Annotated[Collection[str], Flag(name="topic")]
_DEPTHS = (0.5, 0.6, 0.7, 0.8, 0.9)


class FitSettings(Settings):
    """How steering vectors are fitted. None is chosen on held-out pairs."""

    method: Estimator = "natural"
    """How the steering vector is estimated."""
    budget: PositiveFloat | None = None
    """The most harm to ordinary text, in nats a token. Default: 0.028, or 0.16 with --gate."""
    layer: NonNegativeInt | None = None
    """The block to steer after. Default: chosen."""
    strength: PositiveFloat | None = None
    """The factor on the steering vector. Default: the most within --budget."""
    gate: bool = False
    """Steer only prompts that resemble a topic."""
    gate_reads: GateReads = "nearest"
    """The prompt's token that the gate compares with a topic."""
    chat: bool | None = None
    """Apply the chat template. Default: if the model has one."""

    @property
    def most_harm(self) -> float:
        """A gate spares ordinary prompts, so it can afford more."""
        return self.budget or (0.16 if self.gate else 0.028)

    def layers(self, shape: Architecture) -> list[int]:
        """The blocks to try."""
        if self.layer is None:
            return sorted({min(int(share * shape.depth), shape.depth - 1) for share in _DEPTHS})
        if self.layer >= shape.depth:
            raise InputError(f"--layer {self.layer}: the layers are 0 to {shape.depth - 1}.")
        return [self.layer]
