"""The unlearn operation: check everything that can be checked without torch, then train."""

from dataclasses import dataclass, replace

from tllm.ops.core.checkpoints.files import Checkpoint, open_checkpoint
from tllm.ops.core.data.records import Data, read_texts
from tllm.ops.core.lifecycle.outputs import Place
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import collecting_warnings, warn
from tllm.ops.core.results import Result
from tllm.ops.core.storage.provenance import read_input, recording
from tllm.ops.core.storage.text_files import Source
from tllm.ops.core.text.samples import Sample, read_samples, read_sft_samples
from tllm.ops.core.training.job import open_job
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.unlearn.overlap import check_overlap
from tllm.ops.unlearn.settings import Recipe, UnlearnSettings, make_recipe

MEMBERSHIP_SCORES = ("loss", "zlib", "min_k", "min_k_plus")
PRIVACY_METRICS = (
    *(f"{model}mia_{score}" for model in ("", "reference_") for score in MEMBERSHIP_SCORES),
    "privacy_leak",
    "reference_forget_probability",
    "forget_quality",
    "forget_ks",
)
METRICS = (
    "forget_probability",
    "forget_probability_before",
    "forget_probability_max",
    "retain_probability",
    "retain_probability_before",
    "retain_kept",
    "perplexity_ratio",
    "overlap",
    *PRIVACY_METRICS,
)


@dataclass(frozen=True, kw_only=True)
class UnlearnInputs:
    """Checked inputs, beside those that every training command has."""

    forget: list[Sample]
    retain: list[Sample]
    holdout: list[Sample]
    reference: Checkpoint | None
    eval_text: list[str] | None
    overlap: float
    settings: UnlearnSettings
    recipe: Recipe


def unlearn(
    forget: Data,
    retain: Data,
    out: Place,
    *,
    model: Place = DEFAULT_MODEL,
    holdout: Data | None = None,
    reference: Place | None = None,
    eval_text: Source | None = None,
    settings: UnlearnSettings | None = None,
    training: TrainSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` that finds `forget` unlikely, and still knows `retain`.

    Each set is a path or a list of mappings. The other arguments are the flags of `tllm unlearn`.
    """
    settings = settings or UnlearnSettings()
    with collecting_warnings() as warnings, recording():
        forgotten = read_input("forget", forget, read_samples)
        kept = read_input("retain", retain, read_sft_samples)
        overlap = check_overlap(forgotten, kept)
        unseen = [] if holdout is None else read_samples(holdout)
        text = read_input("text", eval_text, read_texts) or None
        job = open_job(
            "unlearn",
            METRICS,
            model,
            out,
            (forget, retain, holdout, reference, eval_text),
            settings=training,
            options=options,
            force=force,
            resume=resume,
            has_goal=True,
        )
        if job.settings.adapter:
            warn("An adapter only covers what its base knows. Without it, the text is back.")
        request = UnlearnInputs(
            forget=forgotten,
            retain=kept,
            holdout=unseen,
            reference=None if reference is None else open_checkpoint(reference),
            eval_text=text,
            overlap=overlap,
            settings=settings,
            recipe=make_recipe(settings, job.checkpoint.architecture),
        )
        from tllm.ops.core.training.run import tune  # torch takes seconds to import
        from tllm.ops.unlearn.method import Unlearning

        return replace(tune(job, Unlearning(job, request)), warnings=warnings)
