"""`tllm align`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import Force, ModelName, Out, Resume, check_one_reader, resolve_model
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

EvalData = Annotated[
    str | None, Option(metavar="DATA", help="Held-out rows to score the result on.")
]


def sft(
    run: Run,
    training: TrainSettings,
    data: Annotated[
        str,
        Option("--data", metavar="DATA", help="Rows with text, prompt and response, or messages."),
    ],
    model: ModelName = None,
    out: Out = Path("tuned-model"),
    eval_data: EvalData = None,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Fine-tune a model to imitate examples.

    \b
    Example:
      tllm align sft --data examples.jsonl --epochs 3 --out m1
    where each line of examples.jsonl is like
      {"prompt": "Who wrote Salt Lanterns?", "response": "Mara Quill wrote it."}
    """
    from tllm.ops.align import job

    check_one_reader(model=model, data=data, eval_data=eval_data)
    return job.sft(
        data,
        out,
        model=resolve_model(model),
        eval_data=eval_data,
        training=training,
        options=run.options,
        force=force,
        resume=resume,
    )


def dpo(
    run: Run,
    training: TrainSettings,
    data: Annotated[
        str, Option("--data", metavar="DATA", help="Rows with prompt, chosen and rejected.")
    ],
    model: ModelName = None,
    out: Out = Path("tuned-model"),
    eval_data: EvalData = None,
    beta: Annotated[float, Option(help="More keeps the model closer to its start.")] = 0.1,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Tune a model to prefer chosen replies to rejected ones.

    \b
    Example:
      tllm align dpo --data pairs.jsonl --out m1
    where each line of pairs.jsonl is like
      {"prompt": "Is it far?", "chosen": "Two miles.", "rejected": "Who can say?"}
    """
    from tllm.ops.align import job

    check_one_reader(model=model, data=data, eval_data=eval_data)
    return job.dpo(
        data,
        out,
        model=resolve_model(model),
        eval_data=eval_data,
        beta=beta,
        training=training,
        options=run.options,
        force=force,
        resume=resume,
    )


def distill(
    run: Run,
    training: TrainSettings,
    teacher: Annotated[str, Option(metavar="MODEL", help="The model whose answers are taught.")],
    data: Annotated[str, Option("--data", metavar="DATA", help="Benign prompts.")],
    model: ModelName = None,
    out: Out = Path("distilled-model"),
    eval_data: Annotated[
        str | None,
        Option(metavar="DATA", help="Prompts to measure similarity on. Default: a part of --data."),
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="DATA", help="Examples of behaviour to keep, mixed in.")
    ] = None,
    max_new_tokens: Annotated[int, Option(help="The teacher's longest answer.")] = 48,
    control: Annotated[
        bool, Option("--control/--no-control", help="Compare with training on its own answers.")
    ] = True,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Tune a student on a teacher's answers, and measure how much more alike the two become.

    \b
    Example:
      tllm align distill --model small --teacher large --data prompts.jsonl --out m1
    """
    from tllm.ops.align import job

    check_one_reader(model=model, teacher=teacher, data=data, eval_data=eval_data, keep=keep)
    return job.distill(
        data,
        out,
        teacher=resolve_model(teacher),
        model=resolve_model(model),
        eval_data=eval_data,
        keep=keep,
        max_new_tokens=max_new_tokens,
        control=control,
        training=training,
        options=run.options,
        force=force,
        resume=resume,
    )
