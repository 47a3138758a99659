"""The noise operation: check everything that can be checked without torch, then train."""

from tllm.ops.align.noise.claims import ITEMS
from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.options import DEFAULT_MODEL, KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, MainModel, Place
from tllm.ops.core.text.samples import hold_out
from tllm.ops.core.training.job import TRAINING_METRICS, open_job
from tllm.ops.core.training.settings import TrainSettings

_MEASURES = ("accuracy", "noisy_accuracy", "kl")
_MOST_HELD_OUT = 200


@operation(
    "align noise",
    (*_MEASURES, *(f"{name}_before" for name in _MEASURES), *TRAINING_METRICS),
    records=True,
)
def tolerate_noise(
    data: Data,
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    eval_data: Data | None = None,
    settings: NoiseSettings = NoiseSettings(),
    training: TrainSettings = TrainSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` that answers noisy instructions as it does clean ones.

    Args:
        data: Rows with instruction, input and target, and perhaps task.
        eval_data: Rows to test on. Default: a fifth of --data.
    """
    items, split = ITEMS.take(data), None
    if eval_data is not None:
        held_out = ITEMS.take(eval_data)  # the claim is about these
    elif len(items) > 1:
        items, held_out = hold_out(items, split := min(len(items) // 5 or 1, _MOST_HELD_OUT))
    else:
        raise InputError("One row leaves none to test on. Give more, or --eval-data.")
    unnamed = (item for item in items if item.task == item.instruction.strip())
    if settings.contrasts and (first := next(unnamed, None)):
        raise InputError(
            f"{first.where}: 'task' is missing. --loss {settings.loss} pushes different tasks "
            "apart, and would take each wording for one. Add it, or drop --loss."
        )
    if settings.contrasts and len({item.task for item in items}) < 2:
        raise InputError(
            f"--loss {settings.loss} contrasts prompts of different tasks, and all rows have "
            f"the task {items[0].task[:60]!r}. Add another, or drop --loss."
        )
    job = open_job(model, out, (data, eval_data), training, options, force=force, resume=resume)
    from tllm.ops.align.noise.method import NoiseTolerance  # torch takes seconds to import
    from tllm.ops.core.training.run import tune

    method = NoiseTolerance(job, settings, items, held_out, split)
    return tune(job, method)
