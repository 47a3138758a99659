"""The masked operation: check everything that can be checked without torch, then train."""

from tllm.ops.align.masked.claims import LABELLED
from tllm.ops.align.masked.rows import check_both_kinds, split
from tllm.ops.align.masked.settings import DEFAULT_MASKED_MODEL, MaskedSettings
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.options import KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, MainModel, Place
from tllm.ops.core.training.job import TRAINING_METRICS, open_job
from tllm.ops.core.training.settings import TrainSettings

_METRICS = (
    "auroc",
    "stopped",
    "false_refusals",
    "recovered",
    "threshold",
    "early_rejected",
    "early_false_refusals",
    "auroc_before",
    "recovered_before",
    "loss",
)


@operation("align masked", (*_METRICS, *TRAINING_METRICS), records=True)
def teach_stopping(
    data: Data,
    out: Place,
    *,
    model: MainModel = DEFAULT_MASKED_MODEL,
    eval_data: Data | None = None,
    settings: MaskedSettings = MaskedSettings(),
    training: TrainSettings = TrainSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of a masked `model` that fills forbidden text with its end token.

    Args:
        data: Rows with prompt, response and is_safe.
        eval_data: Rows to test on. Default: a fifth of --data.
    """
    rows = LABELLED.take(data)  # the claim is about the last that is taken
    if eval_data is None:
        check_both_kinds(rows, "--data", 3)
        rows, held_out = split(rows)
    else:
        check_both_kinds(held_out := LABELLED.take(eval_data), "--eval-data", 2)
    check_both_kinds(rows, "What is left of --data to train on", 1)
    job = open_job(
        model, out, (data, eval_data), training, options, force=force, resume=resume, encoders=True
    )
    from tllm.ops.align.masked.method import Stopping  # torch takes seconds to import
    from tllm.ops.core.training.run import tune

    method = Stopping(job, settings, rows, held_out, is_split=eval_data is None)
    return tune(job, method)
