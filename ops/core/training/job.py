"""The inputs that every training command shares, checked without torch."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.outputs import Destination, open_for_output
from tllm.ops.core.options import RunOptions
from tllm.ops.core.settings import Place
from tllm.ops.core.text.examples import Preview
from tllm.ops.core.training.settings import TrainSettings

TRAINING_METRICS = ("steps", "update_kept")


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """Checked inputs."""

    checkpoint: Checkpoint
    settings: TrainSettings
    options: RunOptions
    out: Destination
    preview: Preview = field(default_factory=Preview)


def open_job(
    model: Place,
    out: Place,
    data: Iterable[object],
    settings: TrainSettings,
    options: RunOptions,
    *,
    force: bool,
    resume: bool,
    encoders: bool = False,
    has_goal: bool = False,
) -> TrainingJob:
    """`data` is whatever the method reads, which --out must not cover."""
    if settings.epochs and settings.steps:
        raise InputError("--epochs and --steps both set the length of training. Give one.")
    checkpoint, destination = open_for_output(
        model,
        out,
        data,
        options,
        force=force,
        encoders=encoders,
        has_goal=has_goal,
        resume=resume,
    )
    if settings.adapter and checkpoint.kind != "full":
        raise InputError(
            f"--adapter needs a full model beneath it, and {checkpoint.folder} is not one. "
            "Drop --adapter to get a merged checkpoint."
        )
    if settings.base_dtype != "auto":
        from tllm.ops.core.training.frozen_base import check_base  # torch takes seconds to import

        check_base(checkpoint, options, settings.base_dtype)
    return TrainingJob(checkpoint=checkpoint, settings=settings, options=options, out=destination)
