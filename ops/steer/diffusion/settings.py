"""What a user can set about sampling between a reference and its anchors."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, PositiveInt

from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Flag, Settings

Method = Literal["deradiff", "weights"]
Scheduler = Literal["own", "ddim"]


class DiffusionSettings(Settings):
    """The strengths to sample at, and how to sample."""

    strength: tuple[float, ...] = ()
    """λ, once for each anchor: 0 is the reference and 1 the anchor."""
    sweep: Annotated[tuple[float, ...], Flag("0,0.5,1", commas=True)] = ()
    """Sample at each of these times --strength."""
    method: Method | None = None
    """Mix the steps, or the weights. Default: weights if the anchors are near the reference."""
    scheduler: Scheduler = "own"
    """The pipeline's own, or DDIM, which needs fewer steps."""
    steps: PositiveInt = 50
    """Denoising steps."""
    samples: PositiveInt = 4
    """Seeds for each prompt."""
    batch_size: PositiveInt = 8
    """Images made together."""
    guidance: NonNegativeFloat | None = None
    """The classifier-free guidance scale. Default: the pipeline's."""
    size: PositiveInt | None = None
    """Pixels a side. Default: the pipeline's."""

    def points(self, anchors: int) -> list[tuple[float, ...]]:
        """Each anchor's λ, for each setting to sample. A sweep always has the reference's."""
        if len(self.strength) not in {0, anchors}:
            raise InputError(f"Give --strength once for each --anchor: {anchors} time(s).")
        strengths = self.strength or (1 / anchors,) * anchors
        factors = sorted({0.0, *self.sweep}) if self.sweep else [1.0]
        return [tuple(factor * strength for strength in strengths) for factor in factors]
