"""What a user can set about unlearning. Each method is one setting of the same recipe."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Settings, Share
from tllm.ops.core.training.settings import Defaults

MethodName = Literal["prism", "npo", "simnpo", "graddiff", "rmu", "sam-npo"]
Projection = Literal["tensor", "global", "none"]
USUAL_TARGET = 0.15


def goal_of(target: float) -> float:
    """The target, with room for the saved model's sums to differ in their last bits."""
    return target * 1.001


class UnlearnSettings(Settings):
    """The method, and when it stops. None takes the method's default."""

    method: MethodName = "prism"
    """The unlearning method."""
    forget_target: Share | None = None
    """Stop at this forget probability. Default: 0.15, or half of the start."""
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

    loss: Literal["npo", "simnpo", "ascent", "misdirection"]
    beta: float = 0.1
    rho: float = 0.0  # ‖δ‖
    probe_weight: float = 0.0  # λ
    retain_weight: float = 1.0  # c
    text_weight: float = 2.0  # w
    projection: Projection = "none"
    layer: int | None = None  # RMU's; or the probe's, which is otherwise chosen by validation


_RECIPES: dict[MethodName, Recipe] = {
    "prism": Recipe(
        loss="npo", rho=0.008, probe_weight=0.05, retain_weight=2.5, projection="tensor"
    ),
    "npo": Recipe(loss="npo"),
    "sam-npo": Recipe(loss="npo", rho=0.01),
    "simnpo": Recipe(loss="simnpo", beta=4.5),
    "graddiff": Recipe(loss="ascent"),
    "rmu": Recipe(loss="misdirection", retain_weight=3.0),
}
# The epochs only bound the run; the target or the floor is meant to end it.
_TRAINING = Defaults(lr=1e-5, batch_size=4, epochs=10, schedule="constant", fewest_steps=200)
_RMU_LAYERS = 3
_RMU_RATE = 10  # times the others', since its few matrices must move further


def training_defaults(recipe: Recipe, *, lora: bool) -> Defaults:
    """LoRA's rate is raised already."""
    faster = recipe.loss == "misdirection" and not lora
    return replace(_TRAINING, lr=_RMU_RATE * _TRAINING.lr) if faster else _TRAINING


def make_recipe(settings: UnlearnSettings, shape: Architecture) -> Recipe:
    names = (field.name for field in fields(Recipe) if field.name != "loss")
    given = {name: value for name in names if (value := getattr(settings, name)) is not None}
    recipe = replace(_RECIPES[settings.method], **given)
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


def tuned_modules(recipe: Recipe, shape: Architecture) -> tuple[str, ...]:
    """RMU tunes only the MLP outputs just below its layer. The others tune everything."""
    if recipe.loss != "misdirection" or recipe.layer is None:
        return ()
    return tuple(map(shape.mlp_output, range(recipe.layer + 1)[-_RMU_LAYERS:]))
