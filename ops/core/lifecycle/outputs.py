"""Where an operation may write, checked before any work so that it costs the user no input."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tllm.ops.core.checkpoints.files import Checkpoint, ModelFiles, open_checkpoint
from tllm.ops.core.checkpoints.tensor_files import content_hash, read_header
from tllm.ops.core.lifecycle.operation import current_call
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result, unmet
from tllm.ops.core.settings import Place
from tllm.ops.core.storage import provenance, state
from tllm.ops.core.storage.lineage import EVIDENCE_FOLDER, Lineage
from tllm.ops.core.storage.publishing import OutputFile, check_destination, rejected_place


@dataclass(frozen=True)
class Origin:
    """Stands for weights that are not one model's: a bundle's, or a pipeline's."""

    weights_hash: str
    lineage: Lineage = field(default_factory=Lineage)


def origin_of(tensor_file: Path) -> Origin:
    return Origin(content_hash(read_header(tensor_file)))


@dataclass(frozen=True)
class Destination:
    """A folder that may be written."""

    path: Path
    force: bool
    resume: bool


def existing(inputs: Iterable[object]) -> list[Path]:
    """Those inputs that are paths on this machine."""
    paths = (Path(s).expanduser() for s in inputs if isinstance(s, str | os.PathLike))
    return [path for path in paths if os.path.exists(path)]  # noqa: PTH110 - a long name is no error


def output_folder(
    out: Place, inputs: Iterable[object], *, force: bool, resume: bool = False
) -> Destination:
    """`inputs` is whatever the operation reads, which the output must not cover."""
    path = Path(out).expanduser().resolve()
    check_destination(path, force, existing(inputs))
    state.make_folder(state.entry("steps").parent)
    return Destination(path, force, resume)


def open_for_output(
    model: Place,
    out: Place,
    data: Iterable[object],
    options: RunOptions,
    *,
    force: bool,
    resume: bool = False,
    encoders: bool = False,
    has_goal: bool = False,
) -> tuple[Checkpoint, Destination]:
    """The source and the destination. A run that `has_goal` can be rejected with no --require."""
    inputs = existing((*data, model))
    destination = output_folder(out, inputs, force=force, resume=resume)  # before a download
    checkpoint = open_checkpoint(model, options.base, encoders=encoders)
    inputs += [checkpoint.base_folder, checkpoint.lineage_folder]
    check_destination(destination.path, force, inputs)
    if options.require or has_goal:
        check_destination(rejected_place(destination.path), True, inputs)
    if not options.dry_run:
        provenance.keep_run_date(destination.path, resume=resume)
    return checkpoint, destination


def evidence_name(source: ModelFiles | Origin, file: str) -> str:
    """Where the running operation's step keeps a file, relative to its output."""
    command = current_call().command.replace(" ", "-")
    return f"{EVIDENCE_FOLDER}/{len(source.lineage.steps) + 1}-{command}/{file}"


def output_file(
    out: Place,
    inputs: Iterable[object],
    is_ours: Callable[[Path], bool],
    *,
    force: bool,
    flag: str = "--out",
) -> OutputFile:
    """As `output_folder`, for an output that is one file."""
    file = OutputFile(Path(out).expanduser().resolve(), force, is_ours, flag)
    file.check(inputs)
    return file


def publish_file(
    file: OutputFile,
    content: bytes,
    metrics: dict[str, Any],
    details: dict[str, Any],
    *,
    private: bool = False,
) -> Result:
    """If a requirement fails, the file goes beside its place, and the result has no output."""
    failures = unmet(current_call().requirements, metrics)
    place = file.publish(content, accepted=not failures, private=private)
    details = details | {"rejected": str(place) if failures else None}
    return Result(None if failures else place, metrics, details, unmet=failures)
