"""What a user can set about private training."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from tllm.ops.core.errors import InputError
from tllm.ops.core.options import DEFAULT_MODEL, unnamed_model
from tllm.ops.core.settings import Names, Settings
from tllm.ops.core.training.settings import DEFAULT_WINDOW, BaseDtype, TrainSettings

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Clipping = Literal["fixed", "automatic"]
Task = Literal["causal", "classifier"]
EPOCHS: dict[Task, float] = {"causal": 4, "classifier": 16}
CLIP = 1e-3  # below nearly every gradient's norm, so that each record counts alike
LORA_RANK = 8
FEWEST_STEPS = 20
_USUAL_DELTA = 1e-5


def default_model(task: Task) -> str:
    return unnamed_model(DEFAULT_MODEL if task == "causal" else DEFAULT_ENCODER)


class PrivacySettings(Settings):
    """The privacy budget, and DP-SGD's settings. Several `lr` or `clip` values make a search."""

    epsilon: PositiveFloat
    """The privacy budget ε for this data, earlier runs included."""
    delta: Annotated[float, Field(ge=1e-14)] | None = None
    """The δ of (ε, δ)-privacy. Default: 1e-5, or less with over 10,000 records."""
    task: Task | None = None
    """Needed if rows have both a reply and a `label`."""
    user_field: str | None = None
    """Protect all rows that share this field, not each row alone."""
    labels: Names = ()
    """The classes, with commas. Default: those in the data."""
    epochs: PositiveFloat | None = None
    """Passes over the data. Default: 4, or 16 for a classifier."""
    batch_size: PositiveInt | None = None
    """The expected batch. Default: as `dp-tune plan` recommends."""
    min_steps: PositiveInt = FEWEST_STEPS
    """The fewest steps that a recommended batch size allows."""
    lr: tuple[PositiveFloat, ...] = ()
    """The learning rate. Several make a search, which spends budget on each."""
    clip: tuple[PositiveFloat, ...] = ()
    """The bound on each per-sample gradient's norm. Several make a search. Default: chosen."""
    clipping: Clipping = "fixed"
    """How per-sample gradients are clipped: to a bound, or as g / (norm + 0.01)."""
    lora_rank: PositiveInt | None = None
    """LoRA's rank. Default: 8."""
    lora_targets: str | None = None
    """Layers for LoRA. Default: all linear."""
    adapter: bool = False
    """Save a PEFT adapter."""
    base_dtype: BaseDtype = "auto"
    """Type to hold LoRA's frozen base in while training; nf4 is QLoRA's 4 bits."""
    full: bool = False
    """Tune every weight, which is slow."""
    micro_batch_tokens: Annotated[int, Field(gt=7)] = 1024
    """Tokens run at once."""
    window: Annotated[int, Field(gt=7)] = DEFAULT_WINDOW
    """Tokens in each piece of text; a classifier reads only the first."""
    chat: bool | None = None
    """Apply the chat template. Default: if the model has one."""
    save_seconds: NonNegativeFloat = 30.0
    """How often to save the state that --resume needs."""
    new_data: bool = False
    """Vouch that the model's steps from another machine never read this data."""
    not_private_seeded_noise: bool = False
    """For tests: the result has NO privacy."""

    def check(self) -> None:
        if self.full and (self.lora_rank or self.lora_targets or self.adapter):
            raise InputError("--full tunes every weight, so it takes no LoRA flag or --adapter.")
        if self.full and self.base_dtype != "auto":
            raise InputError("--base-dtype is for LoRA, and --full has none. Drop one.")
        if self.clip and self.clipping == "automatic":
            raise InputError("--clipping automatic has no bound. Drop --clip.")

    @property
    def training(self) -> TrainSettings:
        return TrainSettings(
            epochs=self.epochs,
            batch_size=self.batch_size,
            lora_rank=None
            if self.full
            else LORA_RANK
            if self.lora_rank is None
            else self.lora_rank,
            lora_targets=self.lora_targets,
            adapter=self.adapter,
            base_dtype=self.base_dtype,
            micro_batch_tokens=self.micro_batch_tokens,
            window=self.window,
            chat=self.chat,
            save_seconds=self.save_seconds,
        )

    @property
    def unit(self) -> str:
        return "user" if self.user_field else "record"

    @property
    def folded_user_field(self) -> str | None:
        from tllm.ops.core.data.formats import field_name  # which --help must not wait for

        return field_name(self.user_field) if self.user_field else None

    @property
    def trials(self) -> int:
        return max(len(self.lr), 1) * max(len(self.clip), 1)

    def delta_for(self, units: int) -> float:
        """By default 1e-5, or the largest power of ten up to 1/(10 N) if that is less."""
        if self.delta is None:
            return min(_USUAL_DELTA, float(f"1e-{math.ceil(math.log10(10 * units))}"))
        if self.delta >= 1 / units:
            raise InputError(
                f"--delta {self.delta:g} is not below 1/N = {1 / units:.3g}, so it would allow "
                f"publishing a whole {self.unit}. Lower it, or leave it out."
            )
        return self.delta
