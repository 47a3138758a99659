"""What a user can set about noise and about the loss."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeFloat

from tllm.ops.core.settings import Flag, Settings

NoiseLoss = Literal["bounded", "published", "released", "staged", "consistency", "noisy-sft", "sft"]
Kind = Literal["character", "word", "string", "clause"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_CLEAN_SHARE = 0.75


class NoiseSettings(Settings):
    """The noise, and the loss that teaches tolerance of it."""

    loss: NoiseLoss = "staged"
    """The first three are forms of CoIPO, and need each row's `task`."""
    kinds: Annotated[tuple[Kind, ...], Field(min_length=1), Flag("A,B,...", commas=True)] = KINDS
    """The kinds of noise."""
    strength: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The share of words changed. It also scales the clutter."""
    protect: bool = True
    """Leave the words of a task's labels whole."""
    mu: NonNegativeFloat = 1.0
    """The weight of the KL terms."""
    cap: NonNegativeFloat = 5.0
    """The KL divergence, in nats, beyond which an unrelated prompt is pushed no further."""

    def at(self, progress: float) -> "NoiseSettings":
        """Once that share of the steps is done. Noise slows the learning of a task that is new."""
        if self.loss != "staged":
            return self
        return self.replace(loss="sft" if progress < _CLEAN_SHARE else "consistency")

    @property
    def contrasts(self) -> bool:
        """Whether the loss needs a prompt from another task."""
        return self.loss in {"bounded", "published", "released"}
