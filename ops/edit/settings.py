"""What a user can set about an edit, and the defaults that follow from the model."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from tllm.ops.core.checkpoints.architectures import Architecture
from tllm.ops.core.errors import InputError
from tllm.ops.core.settings import Flag, Settings, check_system

Method = Literal["eamet", "memit", "alphaedit"]
MethodChoice = Literal["auto", "eamet", "memit", "alphaedit"]
Recipe = Literal["tllm", "paper"]
OnConflict = Literal["refuse", "first", "last", "skip", "both"]
MANY_FACTS = 300  # from here, harm to ordinary text is worth more time
# What the locate-then-edit methods read, and gates do not.
_LOCATING = ("layers", "covariance_weight", "clip", "steps", "alignment_weight", "drift_budget")


def _parse_layers(text: str) -> tuple[int, ...]:
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(-?\d{1,4})(?:-(\d{1,4}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"--layers {text}: write numbers and ranges, such as 3,4 or 1-5.")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(layers)


class EditSettings(Settings):
    """How facts are written. None adapts to the model. See docs/edit.md."""

    grow: bool = False
    """Add blocks to hold the facts. The model gets larger, and its own weights stay as they are."""
    method: MethodChoice = "auto"
    """auto: gated units for chat facts, and MEMIT for statements; EAMET if --recipe paper."""
    recipe: Recipe = "tllm"
    """tllm's additions, or the method as published."""
    layers: Annotated[
        tuple[int, ...] | None, Flag("LAYERS", repeatable=False, parse=_parse_layers)
    ] = None
    """Layers to edit, such as 3,4 or 1-5."""
    covariance_weight: PositiveFloat | None = None
    """The weight of the key covariance, which protects ordinary text, against one fact."""
    clip: PositiveFloat | None = None
    """The largest shift, as a share of the hidden state."""
    steps: PositiveInt | None = None
    """The most search steps for each fact."""
    alignment_weight: NonNegativeFloat | None = None
    """Scales EAMET's two terms; 1 is the paper's."""
    drift_budget: PositiveFloat | None = None
    """More makes facts generalise further and costs more perplexity."""
    finish: bool | None = None
    """Last-layer refinement, which completes the edit. Default: unless --recipe paper."""
    max_perplexity_ratio: Annotated[float, Field(gt=1)] | None = None
    """The most that the edit may raise perplexity."""
    collapse_ratio: Annotated[float, Field(gt=1)] = 2.0
    """Save nothing if perplexity grows by more than this."""
    chat: bool | None = None
    """Put prompts under the chat template. Default: questions."""
    system: str | None = None
    """The system prompt that the model will be used with."""
    on_conflict: OnConflict = "refuse"
    """What to do when a prompt, or a rewording of it, has two targets."""
    scored_facts: PositiveInt = 200
    """With more facts, rates other than efficacy are measured on a sample of this many."""
    batch_size: PositiveInt | None = None
    """Subjects searched together. Default: 32, or 128 on a GPU."""
    reference: bool = False
    """Search plainly, one subject at a time. Slow; for checks."""

    def check(self) -> None:
        if self.alignment_weight and self.method not in ("auto", "eamet"):
            raise InputError("--alignment-weight belongs to --method eamet.")
        if self.grow and not self.gates:
            raise InputError(
                "--grow has a method of its own. Drop it, or drop --method and --recipe paper."
            )
        check_system(self.system, self.chat)

    @property
    def gates(self) -> bool:
        """Whether chat facts become gated units."""
        return self.method == "auto" and self.recipe == "tllm"

    @property
    def locating_flags(self) -> list[str]:
        """Those that are set."""
        return [f"--{n.replace('_', '-')}" for n in _LOCATING if getattr(self, n) is not None]


@dataclass(frozen=True, kw_only=True)
class EditPlan:
    """Settings with nothing left open."""

    method: Method
    recipe: Recipe
    layers: tuple[int, ...]
    finish_layer: int | None
    drafting_layers: tuple[int, ...]  # they take a share of the refinement
    covariance_weight: float
    clip: float
    clips_by_key: bool  # `clip` is a multiple of the key's norm, and not of the state's
    steps: int
    alignment_weight: float
    drift_budget: float
    batch_size: int
    reference: bool

    @property
    def paper(self) -> bool:
        return self.recipe == "paper"

    @property
    def shifted_layers(self) -> tuple[int, ...]:
        """Where the target search adds its shifts."""
        return self.layers[-1:] if self.paper else self.layers

    @property
    def written_layers(self) -> tuple[int, ...]:
        finish = () if self.finish_layer is None else (self.finish_layer,)
        return tuple(sorted({*self.layers, *self.drafting_layers, *finish}))


def make_plan(
    settings: EditSettings,
    shape: Architecture,
    facts: int,
    *,
    earlier: int = 0,
    accelerated: bool = False,
) -> EditPlan:
    """Fill in the defaults for this model and this many facts, on top of `earlier` written ones."""
    total = facts + earlier
    paper = settings.recipe == "paper"
    layers = _default_layers(shape, paper) if settings.layers is None else settings.layers
    if not layers or not all(0 <= layer < shape.depth for layer in layers):
        raise InputError(
            f"--layers {','.join(map(str, layers))}: the layers are 0 to {shape.depth - 1}."
        )
    for layer in layers:
        shape.projection(layer)  # refuses one that has none
    finish = not paper if settings.finish is None else settings.finish
    drafts = finish and not paper and shape.additive and shape.depth > 8 and facts >= MANY_FACTS
    usual: Method = "eamet" if paper or settings.alignment_weight else "memit"
    method = usual if settings.method == "auto" else settings.method
    official = paper and method == "eamet"
    alignment = settings.alignment_weight
    if alignment is None:
        alignment = 0.0 if method != "eamet" else 1.0 if paper else 0.1
    return EditPlan(
        method=method,
        recipe=settings.recipe,
        layers=tuple(sorted(set(layers))),
        finish_layer=last_layer(shape) if finish else None,
        drafting_layers=tuple(n for n in _suited(shape) if n < last_layer(shape))[-2:]
        if drafts
        else (),
        # kᵀC⁻¹k grows with the key's size, so the weight that balances it does too.
        covariance_weight=settings.covariance_weight or shape.mlp_width / 2,
        clip=settings.clip or (4.5 if official else 0.75 if paper else 1.0),
        clips_by_key=official and not settings.clip,
        steps=settings.steps or (25 if official else 20 if paper else 10),
        alignment_weight=alignment,
        drift_budget=settings.drift_budget or round(0.0038 * total**0.125, 5) * (facts / total),
        batch_size=settings.batch_size or (128 if accelerated else 32),
        reference=settings.reference,
    )


def _writing(shape: Architecture) -> list[int]:
    if not (layers := [layer for layer, found in enumerate(shape.projections) if found]):
        raise InputError(
            f"No layer of this {shape.model_type} model has a matrix of its own that writes into "
            "the residual stream, so it cannot be edited. Teach it with `tllm align sft`."
        )
    return layers


def last_layer(shape: Architecture) -> int:
    """The last that has a matrix to edit."""
    return _writing(shape)[-1]


def _suited(shape: Architecture) -> list[int]:
    """The layers with an MLP, unless the lower half has none. A mixer holds facts less well."""
    mlps = [layer for layer in _writing(shape) if shape.projection(layer).kind != "mixer"]
    return mlps if mlps and mlps[0] <= shape.depth // 2 else _writing(shape)


def _default_layers(shape: Architecture, paper: bool) -> tuple[int, ...]:
    suited, top = _suited(shape), min(shape.depth // 3, 8) if paper else shape.depth // 2
    layers = tuple(layer for layer in suited if layer <= top) or (suited[0],)
    if paper:
        return layers[-3:] if shape.additive else layers[-1:]
    # Keys are most particular to a subject in the lowest layers.
    return layers[:7]
