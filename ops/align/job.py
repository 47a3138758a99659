"""The align operations: check everything that can be checked without torch, then train."""

from dataclasses import replace
from types import SimpleNamespace

from tllm.ops.align.pairs import read_pairs
from tllm.ops.core.errors import check_range
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.outputs import Place
from tllm.ops.core.passages import Data, read_passages
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.results import Result
from tllm.ops.core.training.job import open_job
from tllm.ops.core.training.settings import TrainSettings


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
    with collecting_warnings() as warnings:
        passages = read_passages(data)
        held_out = [] if eval_data is None else read_passages(eval_data)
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
        from tllm.ops.align.imitation import Supervised  # torch takes seconds to import
        from tllm.ops.core.training.run import tune

        return replace(tune(job, Supervised(job, passages, held_out)), warnings=warnings)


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
    with collecting_warnings() as warnings:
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
        from tllm.ops.align.preference import DirectPreference
        from tllm.ops.core.training.run import tune

        return replace(tune(job, DirectPreference(job, pairs, held_out, beta)), warnings=warnings)
