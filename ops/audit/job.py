"""The audit operation: check everything that can be checked without torch, then measure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tllm.ops.audit import reports
from tllm.ops.audit.claims import Entry, list_claims
from tllm.ops.audit.differences import diff
from tllm.ops.audit.inputs import supply
from tllm.ops.audit.privacy import judge_privacy
from tllm.ops.audit.stages import Shelf, list_stages
from tllm.ops.core.checkpoints.files import Checkpoint, find_model, open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.outputs import Place, planned
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import collecting_warnings, warn
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.storage.lineage import FILE_NAME, read_lineage
from tllm.ops.core.storage.publishing import OutputFile
from tllm.ops.eval.job import evaluate

__all__ = ["audit", "diff", "evaluate"]
METRICS = ("held", "broken", "not_checked", "superseded", "weights_match")


def _open(model: Place, lineage: Place | None, options: RunOptions) -> Checkpoint:
    checkpoint = open_checkpoint(model, options.base, encoders=True)
    if lineage is None:
        return checkpoint
    place = Path(lineage).expanduser()
    folder = place.resolve().parent if place.name == FILE_NAME else find_model(lineage)
    if not (found := read_lineage(folder)).steps:
        raise InputError(f"--lineage {lineage} has no {FILE_NAME}. Give a folder that tllm wrote.")
    return replace(checkpoint, lineage=found, lineage_folder=folder)


def _folders(checkpoint: Checkpoint, search: Sequence[Place]) -> list[Path]:
    named = [Path(place).expanduser().resolve() for place in search]
    if odd := [folder for folder in named if not folder.is_dir()]:
        raise InputError(f"--search {odd[0]}: no such folder. Check the path.")
    return [*named, checkpoint.lineage_folder.parent, checkpoint.folder.parent]


def _failure(entry: Entry) -> str:
    if entry.status == "not checked":
        return f"step {entry.number}'s {entry.claim.check} was not checked: {entry.note}"
    values = "" if entry.now is None else f" is {entry.now:.3g}"
    values += f" and was {entry.then:.3g}" if values and entry.then is not None else ""
    cause = f"; broken by {entry.broken_by}" if entry.broken_by else ""
    return f"step {entry.number}'s {entry.claim.check}{values}{cause}"


def _failures(entries: Sequence[Entry], bounded: set[str], allow_unchecked: bool) -> list[str]:
    """A bound of the user's on one of the two counts replaces the rule that it be zero."""
    failing = set() if "broken" in bounded else {"broken"}
    if not (allow_unchecked or "not_checked" in bounded):
        failing.add("not checked")
    if not entries and "not checked" in failing:
        return ["no step made a claim, so nothing was checked"]
    return [_failure(entry) for entry in entries if entry.status in failing]


def audit(
    model: Place = DEFAULT_MODEL,
    *,
    given: Mapping[str, Place] | None = None,
    lineage: Place | None = None,
    search: Sequence[Place] = (),
    quantize: int | None = None,
    html: Place | None = None,
    card: bool = False,
    allow_unchecked: bool = False,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Measure again, on `model`'s weights, what each step of its lineage claimed.

    `given` is --with, and `card` adds `details["card"]`. The rest are the flags of `tllm audit`.
    """
    options = options or RunOptions()
    requirements = parse_requirements(options.require, METRICS)
    if quantize not in {None, 8, 4}:
        raise InputError("--quantize takes 8 or 4.")
    page = html and OutputFile(Path(html).expanduser().resolve(), force, reports.is_page, "--html")
    if page:
        page.check((given or {}).values())
    with collecting_warnings() as warnings:
        checkpoint = _open(model, lineage, options)
        steps, entries = checkpoint.lineage.steps, list_claims(checkpoint)
        supply(entries, steps, given or {})
        if not steps and not entries:
            raise InputError(
                f"{model} has no lineage, so it claims nothing. If another tool made it from a "
                "checkpoint of tllm's, name that with --lineage."
            )
        shelf = Shelf(checkpoint, _folders(checkpoint, search))
        if options.dry_run:
            plan = [{"check": e.claim.check, "obstacle": e.note or None} for e in entries]
            return replace(planned(METRICS, claims=plan), warnings=warnings)
        stages = list_stages(checkpoint, quantize)
        gaps = [stage.number for stage in stages[1:] if not stage.is_step and not stage.bits]
        for number in gaps:
            whose = (
                "These weights" if number == len(steps) else f"Step {number + 1}'s input weights"
            )
            warn(f"{whose} are not those that step {number} wrote: another tool changed them.")
        privacy = judge_privacy(entries, steps, max(gaps, default=0))
        if any(entry.status is None for entry in entries):
            from tllm.ops.audit.tracing import measure_claims  # torch takes seconds to import

            measure_claims(checkpoint, entries, stages, shelf, options)
        counts = Counter(entry.status for entry in entries)
        if counts["not checked"]:
            remedy = "" if allow_unchecked else " --allow-unchecked accepts that."
            warn(f"{counts['not checked']} of {len(entries)} claim(s) were not checked.{remedy}")
        metrics = {name: counts[name] for name in ("held", "broken", "superseded")}
        metrics |= {"not_checked": counts["not checked"], "weights_match": len(steps) not in gaps}
        details: dict[str, Any] = {"model": str(checkpoint.folder), "quantize": quantize}
        details |= {"claims": [entry.row for entry in entries], "privacy": privacy}
        report = reports.Report(checkpoint.folder.name, entries, stages, privacy, warnings)
        if card:
            details["card"] = reports.model_card(report)
        if page:
            details["html"] = str(page.publish(reports.web_page(report).encode(errors="replace")))
        failures = _failures(entries, {wanted.metric for wanted in requirements}, allow_unchecked)
        failures += unmet(requirements, metrics)
        return Result(None, metrics, details, warnings, failures)
