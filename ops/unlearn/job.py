"""The unlearn operation: check everything that can be checked without torch, then train."""

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.claims import TEXT
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.options import DEFAULT_MODEL, KeepSettings, RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, DataFile, MainModel, ModelName, Place
from tllm.ops.core.text.samples import read_samples
from tllm.ops.core.training.job import TRAINING_METRICS, open_job
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.unlearn.claims import FORGET, RETAIN
from tllm.ops.unlearn.inputs import PRIVACY_METRICS, UnlearnInputs
from tllm.ops.unlearn.overlap import check_overlap
from tllm.ops.unlearn.settings import UnlearnSettings, make_recipe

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


@operation("unlearn", (*METRICS, *TRAINING_METRICS), records=True)
def unlearn(
    forget: Data,
    retain: Data,
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    holdout: Data | None = None,
    reference: ModelName | None = None,
    eval_text: DataFile | None = None,
    settings: UnlearnSettings = UnlearnSettings(),
    training: TrainSettings = TrainSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` that finds `forget` unlikely, and still knows `retain`.

    Args:
        forget: What to forget: rows, a text file or a folder.
        retain: Similar data that must stay.
        holdout: Like the forget set, but never seen: for membership inference.
        reference: A model that never saw the forget set, to compare.
        eval_text: Text for perplexity. Default: the model's own samples.
    """
    if training.base_dtype == "nf4":
        raise InputError(
            "Rounding to 4 bits hides part of what a model knows, so unlearning there leaves it "
            "in the saved weights. Use --base-dtype bfloat16."
        )
    forgotten = FORGET.take(forget)
    kept = RETAIN.take(retain)
    overlap = check_overlap(forgotten, kept)
    unseen = [] if holdout is None else read_samples(holdout)
    text = None if eval_text is None else TEXT.take(eval_text) or None
    job = open_job(
        model,
        out,
        (forget, retain, holdout, reference, eval_text),
        training,
        options,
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

    return tune(job, Unlearning(job, request))
