"""What a user can set about fitting preferences."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import check_choice, check_range

Method = Literal["likelihood", "moments", "independent"]


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings:
    """Each field is the flag of the same name."""

    method: Method = "likelihood"
    rank: int | None = None
    bootstrap: int | None = None
    items: tuple[str, ...] = ()
    baselines: bool = True

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        check_range(self, "rank", least=1)
        check_range(self, "bootstrap", least=0)
