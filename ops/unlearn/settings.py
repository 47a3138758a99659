"""What a user can set about unlearning. Each method is one setting of the same recipe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import log
from tllm.ops.core.ranks import wants_sharding
from tllm.ops.core.settings import Settings, Share
from tllm.ops.core.training.settings import Defaults, TrainSettings

MethodName = Literal[
    "kfac", "distill", "repselect", "prism", "npo", "simnpo", "graddiff", "rmu", "sam-npo"
]
Projection = Literal["tensor", "global", "none"]
USUAL_TARGET = 0.15
USUAL_REPLY = "I don't have any information about that."


def goal_of(target: float) -> float:
    """The target, with room for the saved model's sums to differ in their last bits."""
    return target * 1.001


class UnlearnSettings(Settings):
    """The method, and when it stops. None takes the method's default."""

    method: MethodName | None = None
    """The unlearning method. Default: kfac, or prism with flags that kfac has no use for."""
    reply: str = USUAL_REPLY
    """What a chat model says in place of a forgotten answer. '' teaches no reply."""
    forget_target: Share | None = None
    """The probability that no forget row may stay above. Default: 0.15, or half the mean start."""
    margin: Annotated[float, Field(ge=1)] | None = None
    """Train each row to the target divided by this. Default: 1 with --about, else the method's."""
    retain_floor: Share = 0.9
    """The share of retain probability that must be kept."""
    max_perplexity_ratio: Annotated[float, Field(gt=1)] = 1.1
    """How much perplexity may grow."""
    check_every: PositiveInt = 10
    """The most steps between two checks."""
    patience: PositiveInt = 5
    """Give up after this many checks in a row below the floor."""
    beta: PositiveFloat | None = None
    """NPO's or SimNPO's β."""
    rho: NonNegativeFloat | None = None
    """The length of the sharpness-aware step."""
    probe_weight: NonNegativeFloat | None = None
    """The weight of PRISM's probe."""
    retain_weight: NonNegativeFloat | None = None
    """The weight of the retain loss."""
    text_weight: NonNegativeFloat | None = None
    """The weight of the KL regulariser on ordinary text. 0 gives the papers' losses."""
    projection: Projection | None = None
    """How the forget gradient is projected away from the retain gradient."""
    layer: NonNegativeInt | None = None
    """The layer for the probe, or for RMU."""

    def target(self, before: float) -> float:
        """Text that was never memorised starts below the usual target."""
        return min(USUAL_TARGET, before / 2) if self.forget_target is None else self.forget_target


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A step's gradient: project(∇[forget + λ·probe] at θ + δ) + c·∇retain + w·∇text."""

    method: MethodName
    loss: Literal["npo", "simnpo", "ascent", "misdirection", "odds", "none"]
    margin: float = 1.0
    beta: float = 0.1
    rho: float = 0.0  # ‖δ‖
    probe_weight: float = 0.0  # λ
    retain_weight: float = 1.0  # c
    text_weight: float = 2.0  # w
    projection: Projection = "none"
    layer: int | None = None  # RMU's; or the probe's, which is otherwise chosen by validation


_RECIPES = {
    recipe.method: recipe
    for recipe in (
        Recipe(method="kfac", loss="odds", margin=40, text_weight=1),
        Recipe(method="repselect", loss="odds", text_weight=1),
        Recipe(method="distill", loss="none", margin=2, text_weight=1),
        Recipe(
            method="prism",
            loss="npo",
            rho=0.008,
            probe_weight=0.05,
            retain_weight=2.5,
            projection="tensor",
        ),
        Recipe(method="npo", loss="npo"),
        Recipe(method="sam-npo", loss="npo", rho=0.01),
        Recipe(method="simnpo", loss="simnpo", beta=4.5),
        Recipe(method="graddiff", loss="ascent"),
        Recipe(method="rmu", loss="misdirection", retain_weight=3.0),
    )
}
# The epochs only bound the run; the target or the floor is meant to end it.
_TRAINING = Defaults(lr=1e-5, batch_size=4, epochs=20, schedule="constant", fewest_steps=300)
_WHITENED = replace(_TRAINING, batch_size=8, epochs=10, fewest_steps=120)
_DISTILLING = Defaults(lr=7e-5, batch_size=8, epochs=8, schedule="linear", fewest_steps=100)
_RMU_LAYERS, _KFAC_LAYERS = 3, 8
_RMU_RATE = 10  # times the others', since its few matrices must move further
_PRISM_PARTS = ("beta", "rho", "probe_weight", "projection", "layer")


def training_defaults(recipe: Recipe, *, lora: bool) -> Defaults:
    """LoRA's rate is raised already."""
    if recipe.loss in {"odds", "none"}:
        return _WHITENED if recipe.loss == "odds" else _DISTILLING
    faster = recipe.loss == "misdirection" and not lora
    return replace(_TRAINING, lr=_RMU_RATE * _TRAINING.lr) if faster else _TRAINING


def _unusable(method: MethodName, settings: UnlearnSettings, training: TrainSettings) -> str | None:
    """What was asked for, and has no part in a method that is not one of PRISM's kin."""
    if _RECIPES[method].loss not in {"odds", "none"}:
        return None
    flags = [name for name in _PRISM_PARTS if getattr(settings, name) is not None]
    adamw = ("lr", "schedule", "warmup", "weight_decay") * (method != "distill")
    flags += [name for name in adamw if getattr(training, name)]
    found = [f"--{name.replace('_', '-')}" for name in flags]
    return next(iter(found + ["LoRA"] * bool(training.rank) + ["FSDP"] * wants_sharding()), None)


def _method(settings: UnlearnSettings, training: TrainSettings) -> MethodName:
    method = settings.method or "kfac"
    if not (flag := _unusable(method, settings, training)):
        return method
    if settings.method:
        raise InputError(f"{flag} has no part in --method {method}. Drop one of the two.")
    log.info(f"{flag} has no part in kfac, so the method is prism, which is easier to undo.")
    return "prism"


def make_recipe(settings: UnlearnSettings, training: TrainSettings, shape: Architecture) -> Recipe:
    names = (field.name for field in fields(Recipe) if field.name not in {"loss", "method"})
    given = {name: value for name in names if (value := getattr(settings, name)) is not None}
    recipe = replace(_RECIPES[_method(settings, training)], **given)
    misdirects = recipe.loss == "misdirection"
    if settings.beta and recipe.loss not in {"npo", "simnpo"}:
        raise InputError(f"--beta has no part in --method {settings.method}. Drop it.")
    if misdirects and recipe.probe_weight:
        raise InputError("--probe-weight has no part in --method rmu. Drop it.")
    if recipe.layer is None:
        return replace(recipe, layer=shape.depth // 3) if misdirects else recipe
    if not (misdirects or recipe.probe_weight):
        raise InputError("--layer is for --method rmu, or for PRISM's probe. Drop it.")
    if recipe.layer >= shape.depth:
        raise InputError(f"--layer {recipe.layer}: the layers are 0 to {shape.depth - 1}.")
    return recipe


def tuned_modules(recipe: Recipe, shape: Architecture, dense: Sequence[str]) -> tuple[str, ...]:
    """Out of the blocks' `dense` layers. If there are none, everything is tuned."""
    if recipe.loss == "misdirection":
        return tuple(map(shape.mlp_output, range((recipe.layer or 0) + 1)[-_RMU_LAYERS:]))
    if recipe.loss != "odds":
        return ()
    if not dense:
        raise InputError(f"The model has no dense layer for {recipe.method}. Use --method prism.")
    outputs = [p.name for p in shape.projections if p and p.name in dense] or list(dense)
    if recipe.method == "kfac":
        # Changes in the upper layers are the harder ones to undo, and the cheaper to compute.
        upper = outputs[len(outputs) // 2 :]
        return tuple(upper[:: -math.ceil(len(upper) / _KFAC_LAYERS)][::-1])
    mlps = {name.rpartition(".")[0] for name in outputs}
    return tuple(name for name in dense if name.rpartition(".")[0] in mlps)
