"""What a user can set about building a bundle of experts."""

from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from tllm.ops.core.data.mixture_weights import Weights
from tllm.ops.core.settings import Flag, Settings

Mixture = Literal["hoe", "experts", "soup", "mod"]
Preference = Annotated[Weights, Flag("A=0.7,B=0.3")]
MIXTURES: tuple[Mixture, ...] = get_args(Mixture)


class ExpertSettings(Settings):
    """How experts are extracted, merged and routed."""

    rank: PositiveInt = 64
    """The highest rank of an extracted or merged expert."""
    prune: Annotated[float, Field(ge=0, le=0.99)] = 0.2
    """The share of a full checkpoint's update to zero first."""
    merge: bool = True
    """Add experts between the objectives."""
    steps: PositiveInt = 30
    """Optimiser steps for each router."""
    lr: PositiveFloat = 1e-2
    """The routers' learning rate."""
    batch_size: Annotated[int, Field(ge=2)] = 8
    """Rows of each objective in a step."""
    max_new_tokens: PositiveInt = 32
    """The longest answer that is judged."""
    limit: Annotated[int, Field(ge=2)] = 100
    """The most rows that a score is measured on."""
    chat: bool | None = None
    """Apply the chat template. Default: if the model has one."""
