"""What a user can set about teaching attribute tokens."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from tllm.ops.core.settings import Settings

Method = Literal["atttok", "acc", "acm", "tokens", "text"]
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_QUESTION = "What is shown?"


class AttributeSettings(Settings):
    """How attributes are taught."""

    method: Method = "text"
    """Plain words; AttTok's tokens; or those tokens with one of its parts or neither."""
    tile: PositiveInt | None = None
    """Pixels a side; fewer are faster. Default: the model's."""
    epochs: PositiveFloat = 3.0
    """Passes over the data."""
    lr: PositiveFloat = 1e-3
    """The learning rate."""
    batch_size: PositiveInt = 8
    """Rows in a step."""
    lora_rank: PositiveInt = 16
    """LoRA's rank."""
    tune_vision: bool = False
    """Give the vision encoder LoRA too. Its outputs then cannot be cached."""
    balance: bool = True
    """Draw every attribute equally often."""
    refit: bool = True
    """Solve for the attributes' output rows at the end."""
    baselines: bool = True
    """Measure the baselines beside it."""
