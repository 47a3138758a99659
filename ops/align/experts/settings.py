"""What a user can set about building a bundle of experts."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import check_range

Mixture = Literal["hoe", "experts", "soup", "mod"]
MIXTURES: tuple[Mixture, ...] = get_args(Mixture)


@dataclass(frozen=True, kw_only=True)
class ExpertSettings:
    """Each field is the flag of the same name."""

    rank: int = 64
    prune: float = 0.2
    merge: bool = True
    steps: int = 30
    lr: float = 1e-2
    batch_size: int = 8
    max_new_tokens: int = 32
    limit: int = 100
    chat: bool | None = None

    def __post_init__(self) -> None:
        check_range(self, "rank", "steps", "lr", "max_new_tokens", above=0)
        check_range(self, "batch_size", "limit", least=2)
        check_range(self, "prune", least=0, most=0.99)
