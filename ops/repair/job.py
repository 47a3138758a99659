"""The repair operation: check everything that can be checked without torch, then run."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import PositiveInt

from tllm.ops.audit.job import METRICS as AUDIT_METRICS
from tllm.ops.audit.job import Quantize, searched_folder
from tllm.ops.core.checkpoints.files import with_lineage
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.method import carry_out
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.lifecycle.outputs import open_for_output
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, DataFile, Flag, MainModel, Place
from tllm.ops.core.text.samples import read_sft_samples
from tllm.ops.repair.inputs import RepairJob

METRICS = ("broken_before", *AUDIT_METRICS[:4], "facts_taught_again", "steps")


@operation("repair", METRICS, records=True, one_process=True)
def repair(
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    lineage: Annotated[Place | None, Flag("DIR")] = None,
    given: Annotated[Mapping[str, DataFile] | None, Flag("NAME=PATH", name="with")] = None,
    search: Annotated[Sequence[Place], Flag("DIR")] = (),
    quantize: Quantize | None = None,
    keep: Data | None = None,
    system: str | None = None,
    steps: PositiveInt = 600,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write to `out` a copy of `model` on which its broken claims hold again.

    Args:
        lineage: Take the claims from there, if another tool tuned or merged the model.
        given: Data or a key that is not where its step found it. The names are audit's.
        search: Look for earlier checkpoints there too.
        quantize: Mend what breaks when the weights are rounded in this way. They are not saved so.
        keep: Rows that the model must go on knowing, such as those that another tool taught.
        system: The system prompt to teach questions again under, as for `edit`.
        steps: The most training steps. It stops as soon as every claim holds.
    """
    kept = [] if keep is None else read_sft_samples(keep)
    inputs = (lineage, keep, *(given or {}).values())
    checkpoint, destination = open_for_output(
        model, out, inputs, options, force=force, has_goal=True
    )
    source = with_lineage(checkpoint, lineage)
    if not source.lineage.steps:
        raise InputError(
            f"{model} has no lineage, so it has no claim to mend. If another tool made it from a "
            "checkpoint of tllm's, name that with --lineage."
        )
    places = [*map(searched_folder, search), source.lineage_folder.parent, source.folder.parent]
    job = RepairJob(
        checkpoint=source,
        given=given or {},
        search=list(dict.fromkeys(places)),
        quantize=quantize,
        keep=kept,
        system=system,
        steps=steps,
        options=options,
    )
    from tllm.ops.repair.repairing import Repairing  # torch takes seconds to import

    return carry_out(Repairing(job), destination, options)
