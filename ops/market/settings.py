"""What a user can set about a market, and about entering it."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from tllm.ops.core.data.mixture_weights import Weights
from tllm.ops.core.settings import Flag, Names, Settings

Scheme = Literal["gradient", "resample", "mixture"]


class MarketSettings(Settings):
    """The market's platforms and users."""

    platforms: Annotated[int, Field(ge=1, le=100)] = 2
    """How many platforms each pick a model."""
    weights: Annotated[Weights, Flag("A=0.8,B=0.2")] = None
    """The user types' sizes. Default: equal."""
    types: Names = ()
    """The columns to use. Default: all with numbers."""
    top: PositiveInt | None = None
    """Keep only this many models, by mean score."""
    temperature: NonNegativeFloat = 0.0
    """The temperature of users' softmax choice, in units of score. 0 is hard choice."""


class EntrySettings(Settings):
    """How an entrant is trained."""

    scheme: Scheme | None = None
    """The paper's two, or the users' own mixture. Default: resample, or gradient with --pull."""
    pull: NonNegativeFloat | None = None
    """λ, the entry objective's weight in the gradient scheme. Default: 4."""
    limit: PositiveInt = 64
    """The most examples of a type that a score is measured on."""

    def settled(self) -> "EntrySettings":
        scheme = self.scheme or ("resample" if self.pull is None else "gradient")
        return self.replace(scheme=scheme, pull=4.0 if self.pull is None else self.pull)
