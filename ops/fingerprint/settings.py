"""What a user can set about a fingerprint."""

from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import check_choice, check_range

Method = Literal["liteguard", "metav", "distance"]
Kind = Literal["causal", "text-classifier", "image-classifier"]
ALPHA = 0.05


@dataclass(frozen=True, kw_only=True)
class FingerprintSettings:
    """Each field is the flag of the same name."""

    method: Method = "liteguard"
    queries: int = 100
    pool: int = 500
    steps: int = 60
    fit: int | None = None
    snapshots: bool = True

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        check_range(self, "queries", "pool", "steps", "fit", least=1, most=100_000)
