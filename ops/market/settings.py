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

    scheme: Scheme = "gradient"
    """The paper's two schemes, or the baseline: the users' own mixture."""
    pull: NonNegativeFloat = 4.0
    """λ, the entry objective's weight in the gradient scheme."""
    limit: PositiveInt = 64
    """The most examples of a type that a score is measured on."""
