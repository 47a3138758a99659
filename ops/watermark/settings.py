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
    trigger: TriggerKind = "optimised"
    """Optimise the trigger's stem, or keep it random."""
    shadow: bool = True
    """Optimise the trigger against a shadow model, which distils the marked one, too."""
