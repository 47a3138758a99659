"""What a user can set about unlearning. Each method is one setting of the same recipe."""

from dataclasses import dataclass, fields, replace
from typing import Literal, get_args

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError, check_choice, check_range
from tllm.ops.core.training.settings import Defaults

MethodName = Literal["prism", "npo", "simnpo", "graddiff", "rmu", "sam-npo"]
Projection = Literal["tensor", "global", "none"]
USUAL_TARGET = 0.15


def goal_of(target: float) -> float:
    """The target, with room for the saved model's sums to differ in their last bits."""
    return target * 1.001


@dataclass(frozen=True, kw_only=True)
class UnlearnSettings:
    """Each field is the flag of the same name; None takes the method's default."""

    method: MethodName = "prism"
    forget_target: float | None = None
    retain_floor: float = 0.9
    max_perplexity_ratio: float = 1.1
    check_every: int = 10
    patience: int = 5
    beta: float | None = None
    rho: float | None = None
    probe_weight: float | None = None
    retain_weight: float | None = None
    text_weight: float | None = None
    projection: Projection | None = None
    layer: int | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(MethodName))
        if self.projection is not None:
            check_choice("projection", self.projection, get_args(Projection))
        check_range(self, "forget_target", "retain_floor", least=0, most=1)
        check_range(self, "max_perplexity_ratio", above=1)
        check_range(self, "check_every", "patience", "beta", above=0)
        check_range(self, "rho", "probe_weight", "retain_weight", "text_weight", "layer", least=0)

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
