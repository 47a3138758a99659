"""The align operations: check everything that can be checked without torch, then train."""

from pydantic import PositiveFloat, PositiveInt

from tllm.ops.align.claims import SFT_DATA, SFT_EVAL
from tllm.ops.align.pairs import read_pairs
from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.options import DEFAULT_MODEL, KeepSettings, RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, DataFile, MainModel, ModelName, Place
from tllm.ops.core.storage.provenance import inherit
from tllm.ops.core.storage.state import step_folder
from tllm.ops.core.text.prompts import Prompt, distinct_prompts, read_prompts
from tllm.ops.core.text.samples import read_sft_samples, subsample
from tllm.ops.core.training.job import TRAINING_METRICS, open_job
from tllm.ops.core.training.settings import TrainSettings

_PREFERRED = ("loss", "accuracy", "margin")
_SIMILARITIES = ("similarity_before", "similarity_after", "similarity_control", "similarity_lead")
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 1000


@operation("align sft", ("loss", "eval_loss", *TRAINING_METRICS), records=True)
def sft(
    data: Data,
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    eval_data: Data | None = None,
    training: TrainSettings = TrainSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` tuned to imitate `data`.

    Args:
        data: Rows with text, prompt and response, or messages.
        eval_data: Held-out rows to score the result on.
    """
    samples = SFT_DATA.take(data)
    held_out = [] if eval_data is None else SFT_EVAL.take(eval_data)
    job = open_job(model, out, (data, eval_data), training, options, force=force, resume=resume)
    from tllm.ops.align.supervised import SFT  # torch takes seconds to import
    from tllm.ops.core.training.run import tune

    return tune(job, SFT(job, samples, held_out))


@operation(
    "align dpo",
    (*_PREFERRED, *(f"eval_{name}" for name in _PREFERRED), *TRAINING_METRICS),
    records=True,
)
def dpo(
    data: Data,
    out: Place,
    *,
    model: MainModel = DEFAULT_MODEL,
    eval_data: Data | None = None,
    beta: PositiveFloat = 0.1,
    training: TrainSettings = TrainSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` tuned to prefer each pair's chosen reply.

    Args:
        data: Rows with prompt, chosen and rejected.
        eval_data: Held-out rows to score the result on.
        beta: DPO's β, the strength of the KL penalty. More keeps the model closer to its start.
    """
    pairs = read_pairs(data)
    held_out = [] if eval_data is None else read_pairs(eval_data)
    job = open_job(model, out, (data, eval_data), training, options, force=force, resume=resume)
    from tllm.ops.align.direct_preference import DPO
    from tllm.ops.core.training.run import tune

    return tune(job, DPO(job, pairs, held_out, beta))


def _hold_out(data: Place, eval_data: Place | None) -> tuple[list[Prompt], list[Prompt]]:
    prompts = distinct_prompts(read_prompts(data))
    if eval_data is None:
        held_out = subsample(prompts, min(max(len(prompts) // 4, _FEWEST_HELD_OUT), _MOST_HELD_OUT))
    else:
        held_out = distinct_prompts(read_prompts(eval_data))
    unseen = {prompt.text.strip() for prompt in held_out}
    prompts = [prompt for prompt in prompts if prompt.text.strip() not in unseen]
    if not prompts or len(held_out) < _FEWEST_HELD_OUT:
        raise InputError(
            f"Distilling needs {_FEWEST_HELD_OUT} prompts to measure on, and others to train on. "
            "Give more."
        )
    return prompts, held_out


@operation("align distill", ("loss", *_SIMILARITIES, *TRAINING_METRICS), records=True)
def distill(
    data: DataFile,
    out: Place,
    *,
    teacher: ModelName,
    model: MainModel = DEFAULT_MODEL,
    eval_data: DataFile | None = None,
    keep: Data | None = None,
    max_new_tokens: PositiveInt = 48,
    control: bool = True,
    training: TrainSettings = TrainSettings(),
    keeping: KeepSettings = KeepSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` tuned on `teacher`'s answers to the prompts in `data`.

    Args:
        data: Benign prompts.
        teacher: The model whose answers are taught.
        eval_data: Prompts to measure similarity on. Default: a part of --data.
        keep: Examples of behaviour to keep, mixed in.
        max_new_tokens: The teacher's longest answer.
        control: Compare with training on its own answers.
    """
    if control and ranks.world_size() > 1:
        raise InputError("The control trains in one process. Under torchrun, add --no-control.")
    prompts, held_out = _hold_out(data, eval_data)
    kept = [] if keep is None else read_sft_samples(keep)
    job = open_job(
        model, out, (data, eval_data, keep, teacher), training, options, force=force, resume=resume
    )
    source = open_checkpoint(teacher)
    inherit(map(step_folder, source.lineage.steps))
    from tllm.ops.align.distillation import Distillation
    from tllm.ops.core.training.run import tune

    method = Distillation(
        job,
        source,
        prompts=prompts,
        held_out=held_out,
        keep=kept,
        tokens=max_new_tokens,
        control=control,
    )
    return tune(job, method)
