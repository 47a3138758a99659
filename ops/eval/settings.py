"""What a user can set about an evaluation."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from tllm.ops.core.errors import InputError
from tllm.ops.core.models.compression import GGUF_FORMATS, GgufFormat
from tllm.ops.core.settings import Flag, Settings
from tllm.ops.core.training.settings import DEFAULT_WINDOW


def _format(text: str) -> bool | str:
    """--config may give the bare flag as true or false."""
    if text.lower() in GGUF_FORMATS:
        return text.lower()
    try:
        return TypeAdapter(bool).validate_python(text)
    except ValidationError:
        raise InputError(f"--quantize {text!r}: give q8_0, q4_0 or no value.") from None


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
    quantize: Annotated[bool | GgufFormat, Flag("[q8_0|q4_0]", parse=_format, bare="true")] = False
    """Score again with weights rounded as llama-quantize rounds them. With no value, score the
    forget and retain sets at 8 and 4 bits."""
    reword: bool = False
    """Score paraphrased and prefixed forget questions."""
    window: Annotated[int, Field(gt=7)] = DEFAULT_WINDOW
    """Tokens in each piece of running text."""
    chat: bool | None = None
    """Apply the chat template. Default: if the model has one."""
