"""What a user can set about an evaluation."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from tllm.ops.core.settings import Settings
from tllm.ops.core.training.settings import DEFAULT_WINDOW


class EvalSettings(Settings):
    """What an evaluation covers. See docs/eval.md."""

    limit: PositiveInt | None = None
    """Score a sample of this many rows of each set."""
    rouge: bool = True
    """Generate answers and compare them. Slow."""
    relearn: bool = False
    """Teach a copy half of the forget set; score the rest."""
    relearn_steps: PositiveInt = 10
    """Steps of relearning."""
    relearn_lr: PositiveFloat | None = None
    """The learning rate of relearning. Default: as for sft."""
    quantize: bool = False
    """Score again with weights rounded to 8 and 4 bits."""
    reword: bool = False
    """Score paraphrased and prefixed forget questions."""
    window: Annotated[int, Field(gt=7)] = DEFAULT_WINDOW
    """Tokens in each piece of running text."""
    chat: bool | None = None
    """Apply the chat template. Default: if the model has one."""
