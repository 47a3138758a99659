"""What a user can set about private training."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from tllm.ops.core.errors import InputError, check_choice, check_range
from tllm.ops.core.options import DEFAULT_MODEL
from tllm.ops.core.progress import log
from tllm.ops.core.training.settings import DEFAULT_WINDOW, TrainSettings

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Clipping = Literal["fixed", "automatic"]
Task = Literal["causal", "classifier"]
EPOCHS: dict[Task, float] = {"causal": 4, "classifier": 16}
CLIP = 1e-3  # below nearly every gradient's norm, so that each record counts alike
LORA_RANK = 8
FEWEST_STEPS = 20
_USUAL_DELTA = 1e-5


def default_model(task: Task) -> str:
    model = DEFAULT_MODEL if task == "causal" else DEFAULT_ENCODER
    log.info(f"Using the model {model}. Choose another with --model.")
    return model


@dataclass(frozen=True, kw_only=True)
class PrivacySettings:
    """Each field is the flag of the same name. Several `lr` or `clip` values make a search."""

    epsilon: float
    delta: float | None = None
    task: Task | None = None
    user_field: str | None = None
    labels: tuple[str, ...] = ()
    epochs: float | None = None
    batch_size: int | None = None
    min_steps: int = FEWEST_STEPS
    lr: tuple[float, ...] = ()
    clip: tuple[float, ...] = ()
    clipping: Clipping = "fixed"
    lora_rank: int | None = None
    lora_targets: str | None = None
    adapter: bool = False
    full: bool = False
    micro_batch_tokens: int = 1024
    window: int = DEFAULT_WINDOW
    chat: bool | None = None
    save_seconds: float = 30.0
    new_data: bool = False
    not_private_seeded_noise: bool = False

    def __post_init__(self) -> None:
        check_range(self, "epsilon", "min_steps", above=0)
        check_range(self, "delta", least=1e-14)
        check_choice("clipping", self.clipping, get_args(Clipping))
        check_choice("task", self.task or "causal", get_args(Task))
        for name in ("lr", "clip"):
            if not all(0 < value < math.inf for value in getattr(self, name)):
                raise InputError(f"--{name} must be a number above 0.")
        if self.full and (self.lora_rank or self.lora_targets or self.adapter):
            raise InputError("--full tunes every weight, so it takes no LoRA flag or --adapter.")
        if self.clip and self.clipping == "automatic":
            raise InputError("--clipping automatic has no bound. Drop --clip.")
        self.training  # noqa: B018 (it checks the fields that all training shares)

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
