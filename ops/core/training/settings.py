"""What a user can set about training, and the defaults that follow from the model and data."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.settings import Settings, Share

Schedule = Literal["linear", "cosine", "constant"]
BaseDtype = Literal["auto", "float32", "bfloat16", "nf4"]
DEFAULT_WINDOW = 256
_DEFAULT_RANK = 16
_REFERENCE_WIDTH = 4096  # published rates are for 7B models; Adam's best rate goes as 1 / width
_LORA_FACTOR = 10


class TrainSettings(Settings):
    """What all training shares. None takes the method's default."""

    epochs: PositiveFloat | None = None
    """Passes over the data."""
    steps: PositiveInt | None = None
    """Optimiser steps, in place of --epochs."""
    lr: PositiveFloat | None = None
    """The learning rate. Default: scaled to the model's width."""
    batch_size: PositiveInt | None = None
    """Rows in a step, over all processes."""
    schedule: Schedule | None = None
    """How the learning rate falls."""
    warmup: Share = 0.0
    """The share of steps in which the learning rate rises."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decay, on matrices."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm; 0 does not clip."""
    lora_rank: PositiveInt | None = None
    """Tune with LoRA of this rank. Default: tune all weights."""
    lora_targets: str | None = None
    """Layers for LoRA, such as q_proj,v_proj. Default: all linear."""
    adapter: bool = False
    """Save a PEFT adapter, not a merged model. Implies LoRA."""
    base_dtype: BaseDtype = "auto"
    """Type to hold the frozen base in while training; nf4 is QLoRA's 4 bits. Implies LoRA."""
    micro_batch_tokens: Annotated[int, Field(gt=7)] = 1024
    """Tokens run at once; gradients accumulate over a batch."""
    gradient_checkpointing: bool = False
    """Recompute activations, to save memory."""
    window: Annotated[int, Field(gt=7)] = DEFAULT_WINDOW
    """Tokens in each piece of running text."""
    chat: bool | None = None
    """Apply the chat template. Default: if there is one."""
    save_seconds: NonNegativeFloat = 300.0
    """How often to save the state that --resume needs."""

    @property
    def rank(self) -> int:
        """LoRA's, or 0 to tune the weights themselves."""
        implied = self.adapter or self.lora_targets or self.base_dtype != "auto"
        return self.lora_rank or _DEFAULT_RANK * bool(implied)

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, (self.lora_targets or "").split(","))))


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """A method's own choices."""

    lr: float  # for full tuning at a width of 4,096
    batch_size: int
    epochs: float
    schedule: Schedule
    fewest_steps: int = 1


@dataclass(frozen=True, kw_only=True)
class TrainPlan:
    """Everything that the trained weights depend on, with nothing left open."""

    steps: int
    lr: float
    batch_size: int
    schedule: Schedule
    warmup_steps: int
    weight_decay: float
    max_grad_norm: float
    lora_rank: int  # 0 tunes the weights themselves
    modules: tuple[str, ...]  # ends of the names of the linear layers to tune; none means all
    micro_batch_tokens: int
    base_dtype: BaseDtype = "auto"
    frozen_layers: int = 0  # the lowest blocks, which stay as they are with all that they read

    @classmethod
    def constant(cls, steps: int, lr: float) -> "TrainPlan":
        """Full tuning at one rate, for a step that makes its own batches."""
        return cls(
            steps=steps,
            lr=lr,
            batch_size=1,
            schedule="constant",
            warmup_steps=0,
            weight_decay=0.0,
            max_grad_norm=1.0,
            lora_rank=0,
            modules=(),
            micro_batch_tokens=1024,
        )

    def rate(self, step: int) -> float:
        """The learning rate for a step, counted from 0."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / (self.warmup_steps + 1)
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
        return self.lr * shares[self.schedule]

    def confined(self, modules: tuple[str, ...]) -> "TrainPlan":
        """Tune only these layers, unless the user has chosen others."""
        return replace(self, modules=self.modules or modules)


def make_plan(
    settings: TrainSettings, defaults: Defaults, shape: Architecture, rows: int
) -> TrainPlan:
    batch_size = settings.batch_size or defaults.batch_size
    steps = math.ceil((settings.epochs or defaults.epochs) * math.ceil(rows / batch_size))
    steps = settings.steps or max(steps, 1 if settings.epochs else defaults.fewest_steps)
    rank = settings.rank
    lr = defaults.lr * min(_REFERENCE_WIDTH / shape.width, 10) * (_LORA_FACTOR if rank else 1)
    return TrainPlan(
        steps=steps,
        lr=settings.lr or float(f"{lr:.2g}"),
        batch_size=batch_size,
        schedule=settings.schedule or defaults.schedule,
        warmup_steps=int(settings.warmup * steps),
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        lora_rank=rank,
        modules=settings.modules,
        micro_batch_tokens=settings.micro_batch_tokens,
        base_dtype=settings.base_dtype,
    )
