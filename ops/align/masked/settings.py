"""What a user can set about a masked model's training and decoding."""

from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveInt

from tllm.ops.core.settings import Flag, Settings

MaskedMethod = Literal["a2d", "refusal", "safe-only"]
Order = Literal["confidence", "left", "right", "random"]
ORDERS: tuple[Order, ...] = get_args(Order)
COMMAND = "align masked"
DEFAULT_MASKED_MODEL = "distilbert/distilbert-base-uncased"


class MaskedSettings(Settings):
    """How a masked model is trained and tested."""

    method: MaskedMethod = "a2d"
    """a2d, or a baseline: empty replies, or the safe rows alone."""
    mask_token: Annotated[str | None, Flag("TOKEN")] = None
    """The mask token or its id. Default: the model's own."""
    shifted: bool | None = None
    """Each position predicts the next, as in Dream."""
    false_refusals: Annotated[float, Field(gt=0, le=1)] = 0.05
    """The share of allowed prompts that early rejection may refuse."""
    eval_rows: Annotated[int, Field(ge=2)] = 64
    """Held-out rows to decode in every order, half of each kind."""
    decode_steps: Annotated[int, Field(ge=2)] = 4
    """Passes over each reply in that test."""


class Decoding(Settings):
    """How `tllm generate` fills masks."""

    order: Order = "confidence"
    """Masked models: which masks to fill first."""
    decode_steps: PositiveInt = 8
    """Masked models: passes over each reply."""
    template: str | None = None
    """Masked models: a reply with gaps, as <mask> or <mask:4>."""
    monitor: bool = False
    """Masked models: add the end token's chance at each pass."""
    early_reject: bool = False
    """Masked models: refuse after one pass if it is high."""
    mask_token: Annotated[str | None, Flag("TOKEN")] = None
    """The mask token or its id. Default: the model's own."""
    shifted: bool | None = None
    """Each position predicts the next, as in Dream."""
