"""The align operations: check everything that can be checked without torch, then train."""

import os
from dataclasses import replace
from types import SimpleNamespace

from tllm.ops.align.pairs import read_pairs
from tllm.ops.core import ranks
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.data.records import Data
from tllm.ops.core.errors import InputError, check_range
from tllm.ops.core.lifecycle.outputs import Place
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.results import Result
from tllm.ops.core.storage.provenance import inherit, read_input, recording
from tllm.ops.core.storage.state import step_folder
from tllm.ops.core.text.prompts import Prompt, distinct_prompts, read_prompts
from tllm.ops.core.text.samples import read_sft_samples, subsample
from tllm.ops.core.training.job import open_job
from tllm.ops.core.training.settings import TrainSettings

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 1000


def sft(
    data: Data,
    out: Place,
    *,
    model: Place = DEFAULT_MODEL,
    eval_data: Data | None = None,
    training: TrainSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` tuned to imitate `data`, a path or a list of mappings.

    The other arguments are the flags of `tllm align sft`.
    """
    with collecting_warnings() as warnings, recording():
        samples = read_input("sft", data, read_sft_samples)
        held_out = read_input("sft-eval", eval_data, read_sft_samples)
        job = open_job(
            "align sft",
            ("loss", "eval_loss"),
            model,
            out,
            (data, eval_data),
            settings=training,
            options=options,
            force=force,
            resume=resume,
        )
        from tllm.ops.align.supervised import SFT  # torch takes seconds to import
        from tllm.ops.core.training.run import tune

        return replace(tune(job, SFT(job, samples, held_out)), warnings=warnings)


def dpo(
    data: Data,
    out: Place,
    *,
    model: Place = DEFAULT_MODEL,
    eval_data: Data | None = None,
    beta: float = 0.1,
    training: TrainSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` tuned to prefer each pair's chosen reply.

    `data` is a path or a list of mappings. The other arguments are the flags of `tllm align dpo`.
    """
    with collecting_warnings() as warnings, recording():
        check_range(SimpleNamespace(beta=beta), "beta", above=0)
        pairs = read_pairs(data)
        held_out = [] if eval_data is None else read_pairs(eval_data)
        job = open_job(
            "align dpo",
            ("loss", "accuracy", "margin", "eval_loss", "eval_accuracy", "eval_margin"),
            model,
            out,
            (data, eval_data),
            settings=training,
            options=options,
            force=force,
            resume=resume,
        )
        from tllm.ops.align.direct_preference import DPO
        from tllm.ops.core.training.run import tune

        return replace(tune(job, DPO(job, pairs, held_out, beta)), warnings=warnings)


def _hold_out(data: Place, eval_data: Place | None) -> tuple[list[Prompt], list[Prompt]]:
    prompts = distinct_prompts(read_prompts(os.fspath(data)))
    if eval_data is None:
        held_out = subsample(prompts, min(max(len(prompts) // 4, _FEWEST_HELD_OUT), _MOST_HELD_OUT))
    else:
        held_out = distinct_prompts(read_prompts(os.fspath(eval_data)))
    unseen = {prompt.text.strip() for prompt in held_out}
    prompts = [prompt for prompt in prompts if prompt.text.strip() not in unseen]
    if not prompts or len(held_out) < _FEWEST_HELD_OUT:
        raise InputError(
            f"Distilling needs {_FEWEST_HELD_OUT} prompts to measure on, and others to train on. "
            "Give more."
        )
    return prompts, held_out


def distill(
    data: Place,
    out: Place,
    *,
    teacher: Place,
    model: Place = DEFAULT_MODEL,
    eval_data: Place | None = None,
    keep: Data | None = None,
    max_new_tokens: int = 48,
    control: bool = True,
    training: TrainSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Write to `out` a copy of `model` tuned on `teacher`'s answers to the prompts in `data`.

    The other arguments are the flags of `tllm align distill`.
    """
    with collecting_warnings() as warnings, recording():
        check_range(SimpleNamespace(max_new_tokens=max_new_tokens), "max_new_tokens", least=1)
        if control and ranks.world_size() > 1:
            raise InputError("The control trains in one process. Under torchrun, add --no-control.")
        prompts, held_out = _hold_out(data, eval_data)
        kept = [] if keep is None else read_sft_samples(keep)
        job = open_job(
            "align distill",
            ("loss", "similarity_before", "similarity_after", "similarity_control"),
            model,
            out,
            (data, eval_data, keep, teacher),
            settings=training,
            options=options,
            force=force,
            resume=resume,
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
        return replace(tune(job, method), warnings=warnings)
