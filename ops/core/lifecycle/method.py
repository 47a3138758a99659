"""How an operation writes a folder: plan, run, measure, publish. No torch here."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tllm.ops.core.checkpoints.evidence import Retired, make_publishable
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.lifecycle.operation import current_call, planned
from tllm.ops.core.lifecycle.outputs import Destination, Origin
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.ranks import rank
from tllm.ops.core.reading import read_options
from tllm.ops.core.results import Requirement, Result, unmet
from tllm.ops.core.storage import private_data, provenance, state
from tllm.ops.core.storage.lineage import Claim, Retirement, new_step, write_lineage
from tllm.ops.core.storage.publishing import Workspace, workspace

Saved = TypeVar("Saved", bound=ModelFiles | Origin)


@dataclass(frozen=True)
class Findings:
    """What was measured on the saved files."""

    metrics: dict[str, Any]
    claims: list[Claim] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    goals: Sequence[Requirement] = ()  # they fail the run, unless --require bounds that metric
    files: Mapping[str, str] = field(default_factory=dict)  # details that are paths in the output
    private: Mapping[str, bytes] = field(default_factory=dict)  # files for the state folder
    retired: Retired | None = None  # stored facts that the output must not carry
    retirements: Sequence[Retirement] = ()
    bypassed_ledgers: Sequence[str] = ()


class Method(ABC, Generic[Saved]):
    """One way to make an output, with its inputs already read. `carry_out` calls it in order."""

    source: ModelFiles | Origin  # the weights that it starts from
    settings: dict[str, Any]  # for the lineage, so nothing about the data
    needed_bytes = 0  # of disk

    def plan(self) -> dict[str, Any]:
        """Refuse what cannot work, before any weight is loaded. --dry-run prints the result."""
        return {}

    @abstractmethod
    def run(self, space: Workspace) -> Saved | None:
        """Write the output to `space.staged`, and open it from there. Other ranks return None."""

    @abstractmethod
    def measure(self, saved: Saved, space: Workspace) -> Findings:
        """Score what was saved, and not what was in memory."""


def carry_out(
    method: Method[Saved], out: Destination, options: RunOptions, bounds: Sequence[Requirement] = ()
) -> Result:
    """The output appears whole, with a new step in its lineage, or not at all.

    `bounds` are requirements that the user gave through a flag other than --require.
    """
    plan = method.plan()
    if options.dry_run:
        return planned(out=str(out.path), **plan)
    held = workspace(out.path, force=out.force, needed_bytes=method.needed_bytes)
    with nullcontext(Workspace(out.path, out.force)) if rank() else held as space:
        saved = method.run(space)
        gc.collect()  # one model in memory at a time
        if saved is None:
            return Result()
        return _publish(method, saved, method.measure(saved, space), space, options, bounds)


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


def _privacy_notes(source: ModelFiles | Origin, bypassed: Iterable[str]) -> dict[str, list[str]]:
    guarding = private_data.guarding_ledgers(provenance.current())
    if guarding:
        warn("Some of these records have a privacy ledger, and were read without privacy.")
    earlier = private_data.claimed_ledgers(source.lineage.steps)
    return {
        "bypassed_ledgers": sorted({*guarding, *bypassed}),
        "unknown_ledgers": [name for name in earlier if not private_data.is_known(name)],
    }


def _publish(
    method: Method[Saved],
    saved: Saved,
    found: Findings,
    space: Workspace,
    options: RunOptions,
    bounds: Sequence[Requirement],
) -> Result:
    call, source = current_call(), method.source
    requirements, metrics = [*call.requirements, *bounds], dict.fromkeys(call.metrics)
    metrics |= found.metrics
    hashes = (source.weights_hash, saved.weights_hash)
    claims = [_with_goal(claim, requirements, metrics) for claim in found.claims]
    step = new_step(call.command, method.settings, options.seed, *hashes, claims)
    notes = _privacy_notes(source, found.bypassed_ledgers)
    wording = read_options().wording | {"date": provenance.run_date()}
    step = step.model_copy(update={"wording": wording, "retired": [*found.retirements], **notes})
    if isinstance(source, ModelFiles):
        make_publishable(space.staged, source, found.retired)
    provenance.keep_provenance(step)
    for name, content in found.private.items():
        state.keep(state.step_folder(step) / name, content)
    write_lineage(space.staged, source.lineage, step)
    bounded = {wanted.metric for wanted in requirements}
    goals = [goal for goal in found.goals if goal.metric not in bounded]
    failures = unmet([*goals, *requirements], metrics)
    place = space.publish(accepted=not failures)
    provenance.forget_run_date(space.out)
    if failures:
        warn(f"A requirement failed, so the checkpoint is at {place} and not at {space.out}.")
    details = {
        **{name: str(place / file) for name, file in found.files.items()},
        "rejected": str(place) if failures else None,
        **found.details,
    }
    return Result(None if failures else place, metrics, details, unmet=failures)
