"""What a user can set about a fingerprint."""

from typing import Annotated, Literal

from pydantic import Field

from tllm.ops.core.settings import Settings

Method = Literal["liteguard", "metav", "distance"]
Kind = Literal["causal", "text-classifier", "image-classifier"]
ALPHA = 0.05


class FingerprintSettings(Settings):
    """How a fingerprint is made."""

    method: Method = "liteguard"
    """LiteGuard, or one of its baselines."""
    queries: Annotated[int, Field(ge=1, le=100_000)] = 100
    """How many a suspect is asked."""
    pool: Annotated[int, Field(ge=1, le=100_000)] = 500
    """Random strings to choose them from."""
    steps: Annotated[int, Field(ge=1, le=100_000)] = 60
    """Steps for the verifiers, and for images."""
    fit: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Fit on the first so many independent models; the rest calibrate."""
    snapshots: bool = True
    """Enlarge both sets with snapshots and copies."""
