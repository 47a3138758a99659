"""The unlearn operation: check everything that can be checked without torch, then train."""

from collections.abc import Sequence
from typing import Annotated

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.claims import TEXT
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.options import DEFAULT_MODEL, KeepSettings, RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, DataFile, Flag, MainModel, ModelName, Place
from tllm.ops.core.text.samples import Sample, read_samples
from tllm.ops.core.training.job import TRAINING_METRICS, open_job
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.unlearn.history import History
from tllm.ops.unlearn.inputs import PRIVACY_METRICS, UnlearnInputs
from tllm.ops.unlearn.overlap import check_overlap
from tllm.ops.unlearn.request import Request
from tllm.ops.unlearn.settings import UnlearnSettings, make_recipe
from tllm.ops.unlearn.subjects.sets import PROBE_METRICS, gather

METRICS = (
    "forget_probability",
    "forget_probability_before",
    "forget_probability_max",
    "rows_remembered",
    "declined",
    *PROBE_METRICS,
    "retain_probability",
    "retain_probability_before",
    "retain_kept",
    "perplexity_ratio",
    "overlap",
    *PRIVACY_METRICS,
)


@operation("unlearn", (*METRICS, *TRAINING_METRICS), records=True)
def unlearn(
    forget: Data | None = None,
    retain: Data | None = None,
    out: Place = "unlearned-model",
    *,
    about: Annotated[Sequence[str], Flag("NAME")] = (),
    sets: Place | None = None,
    earlier: ModelName | None = None,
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
    """Write to `out` a copy of `model` that has forgotten a subject or some text.

    Args:
        forget: What to forget: rows, a text file or a folder.
        retain: Similar data that must stay. Default: drawn out of the model.
        about: The name of a subject to forget. Repeatable.
        sets: A folder for the sets that are drawn, to review and edit. If it has them already,
            they are used as they stand.
        earlier: For distill: the checkpoint from before the data came in. Default: the lineage's.
        holdout: Like the forget set, but never seen: for membership inference.
        reference: A model that never saw the forget set, to compare.
        eval_text: Text for perplexity. Default: the model's own samples.
    """
    if training.base_dtype == "nf4":
        raise InputError(
            "Rounding to 4 bits hides part of what a model knows, so unlearning there leaves it "
            "in the saved weights. Use --base-dtype bfloat16."
        )
    wanted = Request.read(about, forget, retain, sets, settings.reply)
    unseen = [] if holdout is None else read_samples(holdout)
    text = None if eval_text is None else TEXT.take(eval_text) or None
    job = open_job(
        model,
        out,
        (forget, retain, sets, earlier, holdout, reference, eval_text),
        training,
        options,
        force=force,
        resume=resume,
        has_goal=True,
    )
    if job.settings.adapter:
        warn("An adapter only covers what its base knows. Without it, the text is back.")
    if wanted.names and settings.margin is None:
        # Drawn rows are mostly phrasing, and to drive that deep would harm other subjects.
        settings = settings.replace(margin=1)
    recipe = make_recipe(settings, training, job.checkpoint.architecture)
    if earlier is not None and recipe.method != "distill":
        raise InputError("--earlier is for --method distill. Drop it, or choose that method.")
    history, start, taught = History(job.checkpoint, wanted), None, list[Sample]()
    if recipe.method == "distill":
        start, taught = history.rewound(None if earlier is None else open_checkpoint(earlier))
    drawn = gather(wanted, job, history.taught)
    request = UnlearnInputs(
        forget=drawn.forget,
        retain=drawn.retain,
        drawn=drawn,
        earlier=start,
        taught=taught,
        holdout=unseen,
        reference=None if reference is None else open_checkpoint(reference),
        eval_text=text,
        overlap=check_overlap(drawn.forget, drawn.retain),
        settings=settings,
        recipe=recipe,
    )
    from tllm.ops.core.training.run import tune  # torch takes seconds to import
    from tllm.ops.unlearn.method import Unlearning

    return tune(job, Unlearning(job, request))
