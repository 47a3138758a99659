"""What a user can set about a watermark."""

from typing import Literal

from tllm.ops.core.settings import Settings

PatternName = Literal[
    "list", "dict", "tuple", "str", "range", "print", "sorted", "enumerate", "open"
]
TriggerKind = Literal["optimised", "fixed"]
ALPHA = 0.001


class WatermarkSettings(Settings):
    """The mark and its trigger."""

    pattern: PatternName | None = None
    """The rare spelling that is the mark. Default: list."""
    recipe: Literal["tllm", "paper"] | None = None
    """tllm's secret tails and exact test, or CodeGenGuard's stem alone. Default: tllm."""
    trigger: TriggerKind = "optimised"
    """Optimise the trigger's stem, or keep it random."""
    shadow: bool | None = None
    """Optimise it for a shadow model too, which distils the marked one. Default: if paper."""
