"""The first and last acts of every operation that writes a checkpoint. No torch here."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tllm.ops.core.checkpoints import Checkpoint, open_checkpoint
from tllm.ops.core.lineage import EVIDENCE_FOLDER, Claim, new_step, write_lineage
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.publishing import Workspace, check_destination, rejected_place
from tllm.ops.core.results import Requirement, Result, unmet

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Findings:
    """What was measured on a saved checkpoint."""

    metrics: dict[str, Any]
    claims: list[Claim]
    details: dict[str, Any] = field(default_factory=dict)


def open_for_output(
    model: Place,
    out: Place,
    data: Iterable[object],
    options: RunOptions,
    requirements: Sequence[Requirement],
    *,
    force: bool,
    encoders: bool = False,
) -> tuple[Checkpoint, Path]:
    """The source and the destination, once it is clear that writing costs the user no input."""
    destination = Path(out).expanduser().resolve()
    paths = (Path(s).expanduser() for s in (*data, model) if isinstance(s, str | os.PathLike))
    inputs = [path for path in paths if path.exists()]
    check_destination(destination, force, inputs)  # before a download
    checkpoint = open_checkpoint(model, options.base, encoders=encoders)
    inputs += [checkpoint.base_folder, checkpoint.lineage_folder]
    check_destination(destination, force, inputs)
    if requirements:
        check_destination(rejected_place(destination), True, inputs)
    return checkpoint, destination


def evidence_name(source: Checkpoint, command: str, file: str) -> str:
    """Where the next step keeps a file, relative to its output."""
    return f"{EVIDENCE_FOLDER}/{len(source.lineage.steps) + 1}-{command.replace(' ', '-')}/{file}"


def conclude(
    space: Workspace,
    source: Checkpoint,
    saved: Checkpoint,
    findings: Findings,
    *,
    command: str,
    settings: dict[str, Any],
    seed: int,
    requirements: Sequence[Requirement],
    files: dict[str, str],
) -> Result:
    """Record the step and publish. `files` names details that are paths inside the output."""
    hashes = (source.weights_hash, saved.weights_hash)
    step = new_step(command, settings, seed, *hashes, findings.claims)
    write_lineage(space.staged, source.lineage, step)
    failures = unmet(requirements, findings.metrics)
    place = space.publish(accepted=not failures)
    if failures:
        warn(f"A requirement failed, so the checkpoint is at {place} and not at {space.out}.")
    details = {
        **{name: str(place / file) for name, file in files.items()},
        "rejected": str(place) if failures else None,
        **findings.details,
    }
    return Result(None if failures else place, findings.metrics, details, unmet=failures)
