"""The audit operation: check everything that can be checked without torch, then measure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from tllm.ops.audit import reports
from tllm.ops.audit.consent import supply_for_server
from tllm.ops.audit.stages import Deployment, Rounding, list_stages
from tllm.ops.core.checkpoints.files import ModelFiles, find_model, is_gguf, with_lineage
from tllm.ops.core.checkpoints.gguf_files import refuse_second_rounding
from tllm.ops.core.checkpoints.shelf import Shelf, open_any
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.lifecycle.checks import JUDGES
from tllm.ops.core.lifecycle.entries import Entry, list_claims
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.needs import supply
from tllm.ops.core.lifecycle.operation import current_call, operation, planned
from tllm.ops.core.lifecycle.outputs import output_file
from tllm.ops.core.options import RunOptions, unnamed_model
from tllm.ops.core.progress import warn, warnings_so_far
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, Flag, MainModel, Place
from tllm.ops.core.storage.hub import is_hub_name
from tllm.ops.core.storage.lineage import FILE_NAME, Step

METRICS = ("held", "broken", "not_checked", "superseded", "weights_match")
Quantize = Annotated[
    Literal["q8_0", "q4_0", 8, 4],
    Flag("q8_0|q4_0|8|4", parse=lambda text: int(text) if text in {"8", "4"} else text.lower()),
]


def _open(model: Place, lineage: Place | None, options: RunOptions) -> ModelFiles:
    return with_lineage(open_any(model, options.base), lineage)


def _subject(
    model: Place | None,
    lineage: Place | None,
    endpoint: EndpointSettings | None,
    options: RunOptions,
) -> tuple[ModelFiles, Deployment | None]:
    """A server has no files, so the checkpoint that made the claims stands in for it."""
    if endpoint is None:
        return _open(model or unnamed_model(), lineage, options), None
    if lineage is None:
        if model is None:
            raise InputError("--endpoint needs claims. Name the model's folder with --lineage.")
        return open_any(model, options.base), Deployment(endpoint, None)
    if model is not None and is_gguf(model):  # the file that is served, which tells its rounding
        return _open(model, lineage, options), Deployment(endpoint, None)
    folder = Path(lineage).parent if Path(lineage).name == FILE_NAME else lineage
    name = None if model is None else str(model)
    return _open(folder, lineage, options), Deployment(endpoint, name)


def searched_folder(place: Place) -> Path:
    if (folder := Path(place).expanduser()).is_dir():
        return folder.resolve()
    if "/" in str(place) and is_hub_name(str(place)):
        return find_model(place)
    raise InputError(f"--search {folder.resolve()}: no such folder. Check the path.")


def _judge(
    entries: Sequence[Entry], steps: Sequence[Step], changed_outside: int
) -> tuple[dict[str, Any], list[str]]:
    """Rule on the claims that need no model. Returns details, and remarks for the reports."""
    details, remarks = {}, list[str]()
    for name, judge in JUDGES.items():
        own = [entry for entry in entries if entry.claim.check == name]
        found = judge(own, steps, changed_outside)
        for entry in own:
            entry.record(found.rulings[entry])
        details.update(found.details)
        remarks += found.summary
    return details, remarks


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


@operation("audit", METRICS)
def audit(
    model: MainModel | None = None,
    *,
    given: Annotated[Mapping[str, DataFile] | None, Flag("NAME=PATH", name="with")] = None,
    lineage: Annotated[Place | None, Flag("DIR")] = None,
    endpoint: EndpointSettings | None = None,
    search: Annotated[Sequence[Place], Flag("DIR")] = (),
    quantize: Quantize | None = None,
    html: Annotated[Place | None, Flag("FILE")] = None,
    card: bool = False,
    allow_unchecked: bool = False,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Measure again, on `model`'s weights, what each step of its lineage claimed.

    Args:
        model: A hub name, a GGUF file, or a model, adapter or patch folder. With --endpoint it
            has the claims, or with --lineage too it is the server's name for the model or the
            GGUF file that it runs. Default: $TLLM_MODEL, then a small chat model.
        given: Data or a key that is not where its step found it, by a name such as forget, retain
            or watermark. An unchecked claim says which it needs. NAME@2 is for step 2 alone.
            An agent's environment is code, so it runs only if it is given here, as env.
        lineage: Take the claims from there, for a GGUF file, a server or another tool's model.
        endpoint: The server to audit, on the claims that replies can show. It is sent no private
            data or key that `given` does not name.
        search: Look for earlier checkpoints there too. It may be a model, or a hub name.
        quantize: Audit the weights as llama-quantize rounds them, or rounded to so many bits.
            With --endpoint, it says how the server's weights are rounded.
        html: Also write the report as one web page.
        card: Print a model card's section, in place of the result. In Python, it is
            `details["card"]`.
        allow_unchecked: Pass even if some claims could not be checked.
        force: Replace an --html that tllm wrote.
    """
    inputs = (given or {}).values()
    page = html and output_file(html, inputs, reports.is_page, force=force, flag="--html")
    checkpoint, server = _subject(model, lineage, endpoint, options)
    if quantize:
        refuse_second_rounding(checkpoint)
    steps, entries = checkpoint.lineage.steps, list_claims(checkpoint, options)
    provide = supply_for_server if server else supply
    provide(entries, given or {}, lambda claim: Entry(claim, None, 0, checkpoint, options))
    if not steps and not entries:
        raise InputError(
            f"{model or checkpoint.folder} has no lineage, so it claims nothing. If another tool "
            "made it from a checkpoint of tllm's, name that with --lineage."
        )
    shelf = Shelf(checkpoint, list(map(searched_folder, search)))
    rounding = Rounding.named(quantize) if quantize else None
    if options.dry_run:
        plan = [{"check": e.claim.check, "obstacle": e.note or None} for e in entries]
        return planned(claims=plan, estimate=to_read([checkpoint], options))
    stages = list_stages(checkpoint, rounding, server)
    gaps = [stage.number for stage in stages[1:] if stage.is_gap]
    is_shipped = any(stage.is_shipped for stage in stages)
    for number in gaps:
        whose = "These weights" if number == len(steps) else f"Step {number + 1}'s input weights"
        warn(f"{whose} are not those that step {number} wrote: another tool changed them.")
    judged, remarks = _judge(entries, steps, len(steps) if is_shipped else max(gaps, default=0))
    if any(entry.status is None for entry in entries):
        from tllm.ops.audit.tracing import measure_claims  # torch takes seconds to import

        measure_claims(checkpoint, entries, stages, shelf)
    counts = Counter(entry.status for entry in entries)
    if counts["not checked"]:
        remedy = "" if allow_unchecked else " --allow-unchecked accepts that."
        warn(f"{counts['not checked']} of {len(entries)} claim(s) were not checked.{remedy}")
    metrics: dict[str, Any] = {name: counts[name] for name in ("held", "broken", "superseded")}
    metrics |= {
        "not_checked": counts["not checked"],
        "weights_match": None if is_shipped else len(steps) not in gaps,
    }
    details: dict[str, Any] = {"model": str(checkpoint.folder), "quantize": quantize}
    details |= {"endpoint": server.settings.base} if server else {}
    details |= {"claims": [entry.row for entry in entries]} | judged
    report = reports.Report(checkpoint.folder.name, entries, stages, remarks, warnings_so_far())
    if card:
        details["card"] = reports.model_card(report)
    if page:
        details["html"] = str(page.publish(reports.web_page(report).encode(errors="replace")))
    bounded = {wanted.metric for wanted in current_call().requirements}
    return Result(None, metrics, details, unmet=_failures(entries, bounded, allow_unchecked))
