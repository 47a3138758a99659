"""What a user can set about a market, and about entering it."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.data.mixture_weights import Weights
from tllm.ops.core.errors import check_choice, check_range

Scheme = Literal["gradient", "resample", "mixture"]


@dataclass(frozen=True, kw_only=True)
class MarketSettings:
    """Each field is the flag of the same name."""

    platforms: int = 2
    weights: Weights = None
    types: tuple[str, ...] = ()
    top: int | None = None
    temperature: float = 0.0

    def __post_init__(self) -> None:
        check_range(self, "platforms", least=1, most=100)
        check_range(self, "top", least=1)
        check_range(self, "temperature", least=0)


@dataclass(frozen=True, kw_only=True)
class EntrySettings:
    """Each field is the flag of the same name."""

    scheme: Scheme = "gradient"
    pull: float = 4.0
    limit: int = 64

    def __post_init__(self) -> None:
        check_choice("scheme", self.scheme, get_args(Scheme))
        check_range(self, "pull", least=0)
        check_range(self, "limit", least=1)
