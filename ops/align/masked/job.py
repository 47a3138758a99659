"""The masked operation: check everything that can be checked without torch, then train."""

from dataclasses import replace

from tllm.ops.align.masked.rows import check_both_kinds, read_labelled, split
from tllm.ops.align.masked.settings import COMMAND, DEFAULT_MASKED_MODEL, MaskedSettings
from tllm.ops.core.data.records import Data
from tllm.ops.core.lifecycle.outputs import Place
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.results import Result
from tllm.ops.core.storage.provenance import recording
from tllm.ops.core.training.job import open_job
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
_MOST_HELD_OUT = 300  # of each kind


def teach_stopping(
    data: Data,
    out: Place,
    *,
    model: Place = DEFAULT_MASKED_MODEL,
    eval_data: Data | None = None,
    settings: MaskedSettings | None = None,
    training: TrainSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of a masked `model` that fills forbidden text with its end token.

    `data` is a path or a list of mappings. The rest are the flags of `tllm align masked`.
    """
    with collecting_warnings() as warnings, recording():
        rows = read_labelled(data)
        if eval_data is None:
            check_both_kinds(rows, "--data", 3)
            rows, held_out = split(rows, _MOST_HELD_OUT)
        else:
            check_both_kinds(held_out := read_labelled(eval_data), "--eval-data", 2)
        check_both_kinds(rows, "What is left of --data to train on", 1)
        job = open_job(
            COMMAND,
            _METRICS,
            model,
            out,
            (data, eval_data),
            settings=training,
            options=options,
            force=force,
            resume=resume,
            encoders=True,
        )
        from tllm.ops.align.masked.method import Stopping  # torch takes seconds to import
        from tllm.ops.core.training.run import tune

        method = Stopping(job, settings or MaskedSettings(), rows, held_out)
        return replace(tune(job, method), warnings=warnings)
