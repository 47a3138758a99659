"""What `unlearn` has read and checked, and its measures of membership."""

from dataclasses import dataclass

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.text.samples import Sample
from tllm.ops.unlearn.settings import Recipe, UnlearnSettings
from tllm.ops.unlearn.subjects.sets import Sets

MEMBERSHIP_SCORES = ("loss", "zlib", "min_k", "min_k_plus")
PRIVACY_METRICS = (
    *(f"{model}mia_{score}" for model in ("", "reference_") for score in MEMBERSHIP_SCORES),
    "privacy_leak",
    "reference_forget_probability",
    "forget_quality",
    "forget_ks",
)


@dataclass(frozen=True, kw_only=True)
class UnlearnInputs:
    """Checked inputs, beside those that every training command has."""

    forget: list[Sample]
    retain: list[Sample]
    holdout: list[Sample]
    reference: Checkpoint | None
    earlier: Checkpoint | None  # from before the forget set came in
    taught: list[Sample]  # since then, apart from the forget set
    drawn: Sets
    eval_text: list[str] | None
    overlap: float
    settings: UnlearnSettings
    recipe: Recipe
