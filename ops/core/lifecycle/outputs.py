"""The first and last acts of every operation that writes a checkpoint. No torch here."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tllm.ops.core.checkpoints.evidence import Retired, make_publishable
from tllm.ops.core.checkpoints.files import Checkpoint, ModelFiles, open_checkpoint
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.reading import read_options
from tllm.ops.core.results import Requirement, Result, unmet
from tllm.ops.core.storage import private_data, provenance, state
from tllm.ops.core.storage.lineage import EVIDENCE_FOLDER, Claim, Lineage, new_step, write_lineage
from tllm.ops.core.storage.publishing import Workspace, check_destination, rejected_place

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Findings:
    """What was measured on a saved checkpoint."""

    metrics: dict[str, Any]
    claims: list[Claim]
    details: dict[str, Any] = field(default_factory=dict)
    goals: Sequence[Requirement] = ()  # they fail the run, unless --require bounds that metric
    private: Mapping[str, bytes] = field(default_factory=dict)  # files for the state folder
    retired: Retired | None = None


@dataclass(frozen=True)
class Origin:
    """Stands for weights that are not one model's: a bundle's, or a pipeline's."""

    weights_hash: str
    lineage: Lineage = field(default_factory=Lineage)


def existing(inputs: Iterable[object]) -> list[Path]:
    """Those inputs that are paths on this machine."""
    paths = (Path(s).expanduser() for s in inputs if isinstance(s, str | os.PathLike))
    return [path for path in paths if os.path.exists(path)]  # noqa: PTH110 - a long name is no error


def output_folder(out: Place, inputs: Iterable[object], *, force: bool) -> Path:
    """The destination, once it is clear that writing there costs the user no input."""
    destination, paths = Path(out).expanduser().resolve(), existing(inputs)
    check_destination(destination, force, paths)
    state.make_folder(state.entry("steps").parent)
    return destination


def planned(metrics: Iterable[str], **details: object) -> Result:
    """The result of a dry run."""
    return Result(None, dict.fromkeys(metrics), {"dry_run": True, **details})


def open_for_output(
    model: Place,
    out: Place,
    data: Iterable[object],
    options: RunOptions,
    requirements: Sequence[Requirement],
    *,
    force: bool,
    encoders: bool = False,
    has_goal: bool = False,
    resume: bool = False,
) -> tuple[Checkpoint, Path]:
    """The source and the destination, once it is clear that writing costs the user no input."""
    inputs = existing((*data, model))
    destination = output_folder(out, inputs, force=force)  # before a download
    checkpoint = open_checkpoint(model, options.base, encoders=encoders)
    inputs += [checkpoint.base_folder, checkpoint.lineage_folder]
    check_destination(destination, force, inputs)
    if requirements or has_goal:
        check_destination(rejected_place(destination), True, inputs)
    if not options.dry_run:
        provenance.keep_run_date(destination, resume=resume)
    return checkpoint, destination


def evidence_name(source: ModelFiles | Origin, command: str, file: str) -> str:
    """Where the next step keeps a file, relative to its output."""
    return f"{EVIDENCE_FOLDER}/{len(source.lineage.steps) + 1}-{command.replace(' ', '-')}/{file}"


def _with_goal(claim: Claim, requirements: Sequence[Requirement], metrics: dict[str, Any]) -> Claim:
    """The user's own bound on the claim's metric replaces the step's goal."""
    name, goal = claim.check.rpartition(".")[2], claim.goal
    direction = ">=" if claim.better == "higher" else "<="
    for wanted in requirements:
        if wanted.metric == name and wanted.comparison[0] == direction[0]:
            goal = wanted.bound
    # A claim may leave out something private, such as a system prompt, that the goal was met with.
    if goal is not None and not unmet([Requirement(name, direction, goal)], metrics):
        goal = (min if claim.better == "higher" else max)(goal, claim.value)
    return claim.model_copy(update={"goal": goal})


def _privacy_notes(source: ModelFiles | Origin, bypassed: Sequence[str]) -> dict[str, list[str]]:
    guarding = private_data.guarding_ledgers(provenance.current())
    if guarding:
        warn("Some of these records have a privacy ledger, and were read without privacy.")
    earlier = private_data.claimed_ledgers(source.lineage.steps)
    return {
        "bypassed_ledgers": sorted({*guarding, *bypassed}),
        "unknown_ledgers": [name for name in earlier if not private_data.is_known(name)],
    }


def publish(
    space: Workspace,
    source: ModelFiles | Origin,
    saved: ModelFiles | Origin,
    findings: Findings,
    *,
    command: str,
    settings: dict[str, Any],
    seed: int,
    requirements: Sequence[Requirement],
    files: dict[str, str],
    bypassed_ledgers: Sequence[str] = (),
) -> Result:
    """Record the step and publish. `files` names details that are paths inside the output."""
    hashes = (source.weights_hash, saved.weights_hash)
    claims = [_with_goal(claim, requirements, findings.metrics) for claim in findings.claims]
    step = new_step(command, settings, seed, *hashes, claims)
    wording = read_options().wording | {"date": provenance.run_date()}
    step = step.model_copy(update={"wording": wording, **_privacy_notes(source, bypassed_ledgers)})
    if isinstance(source, ModelFiles):
        make_publishable(space.staged, source, findings.retired)
    provenance.keep_provenance(step)
    for name, content in findings.private.items():
        state.keep(state.step_folder(step) / name, content)
    write_lineage(space.staged, source.lineage, step)
    bounded = {wanted.metric for wanted in requirements}
    goals = [goal for goal in findings.goals if goal.metric not in bounded]
    failures = unmet([*goals, *requirements], findings.metrics)
    place = space.publish(accepted=not failures)
    provenance.forget_run_date(space.out)
    if failures:
        warn(f"A requirement failed, so the checkpoint is at {place} and not at {space.out}.")
    details = {
        **{name: str(place / file) for name, file in files.items()},
        "rejected": str(place) if failures else None,
        **findings.details,
    }
    return Result(None if failures else place, findings.metrics, details, unmet=failures)
