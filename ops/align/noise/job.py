"""The noise operation: check everything that can be checked without torch, then train."""

from dataclasses import replace

from tllm.ops.align.noise.items import read_items
from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.core.data.records import Data
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.outputs import Place
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.results import Result
from tllm.ops.core.storage.provenance import read_input, recording
from tllm.ops.core.text.samples import hold_out
from tllm.ops.core.training.job import open_job
from tllm.ops.core.training.settings import TrainSettings

_MEASURES = ("accuracy", "noisy_accuracy", "kl")
_MOST_HELD_OUT = 200


def tolerate_noise(
    data: Data,
    out: Place,
    *,
    model: Place = DEFAULT_MODEL,
    eval_data: Data | None = None,
    settings: NoiseSettings | None = None,
    training: TrainSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` that answers noisy instructions as it does clean ones.

    `data` is a path or a list of mappings. The rest are the flags of `tllm align noise`.
    """
    settings = settings or NoiseSettings()
    with collecting_warnings() as warnings, recording():
        items, split = read_input("noise", data, read_items), None
        if eval_data is not None:
            held_out = read_input("noise", eval_data, read_items)  # the claim is about these
        elif len(items) > 1:
            items, held_out = hold_out(items, split := min(len(items) // 5 or 1, _MOST_HELD_OUT))
        else:
            raise InputError("One row leaves none to test on. Give more, or --eval-data.")
        if settings.contrasts and len({item.task for item in items}) < 2:
            raise InputError(
                f"--loss {settings.loss} contrasts prompts of different tasks, and all rows have "
                f"the task {items[0].task[:60]!r}. Add another, or use --loss consistency."
            )
        job = open_job(
            "align noise",
            (*_MEASURES, *(f"{name}_before" for name in _MEASURES)),
            model,
            out,
            (data, eval_data),
            settings=training,
            options=options,
            force=force,
            resume=resume,
        )
        from tllm.ops.align.noise.method import NoiseTolerance  # torch takes seconds to import
        from tllm.ops.core.training.run import tune

        method = NoiseTolerance(job, settings, items, held_out, split)
        return replace(tune(job, method), warnings=warnings)
