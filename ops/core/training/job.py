"""The inputs that every training command shares, checked without torch."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.outputs import Place, open_for_output
from tllm.ops.core.options import RunOptions
from tllm.ops.core.ranks import world_size
from tllm.ops.core.results import Requirement, parse_requirements
from tllm.ops.core.text.examples import Preview
from tllm.ops.core.training.settings import TrainSettings

TRAINING_METRICS = ("steps", "update_kept")


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """Checked inputs."""

    command: str
    metrics: tuple[str, ...]
    checkpoint: Checkpoint
    settings: TrainSettings
    options: RunOptions
    requirements: list[Requirement]
    out: Path
    force: bool
    resume: bool
    preview: Preview = field(default_factory=Preview)


def open_job(
    command: str,
    metrics: Collection[str],
    model: Place,
    out: Place,
    data: Iterable[object],
    *,
    settings: TrainSettings | None,
    options: RunOptions | None,
    force: bool,
    resume: bool,
    encoders: bool = False,
    has_goal: bool = False,
) -> TrainingJob:
    """`metrics` are the method's own, and `data` whatever it reads, which --out must not cover."""
    settings, options = settings or TrainSettings(), options or RunOptions()
    names = (*metrics, *TRAINING_METRICS)
    requirements = parse_requirements(options.require, names)
    if settings.epochs and settings.steps:
        raise InputError("--epochs and --steps both set the length of training. Give one.")
    if options.device_map and world_size() > 1:
        raise InputError("--device-map is for one process. Under torchrun, shard with FSDP.")
    checkpoint, destination = open_for_output(
        model,
        out,
        data,
        options,
        requirements,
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
    return TrainingJob(
        command=command,
        metrics=names,
        checkpoint=checkpoint,
        settings=settings,
        options=options,
        requirements=requirements,
        out=destination,
        force=force,
        resume=resume,
    )
