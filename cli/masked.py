"""`tllm align masked`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import Force, ModelName, Out, Resume, check_one_reader, resolve_model
from tllm.ops.align.masked.settings import DEFAULT_MASKED_MODEL, MaskedMethod, MaskedSettings
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings

MaskToken = Annotated[
    str | None, Option(metavar="TOKEN", help="The mask token or its id. Default: the model's own.")
]
Shifted = Annotated[
    bool | None,
    Option("--shifted/--no-shifted", help="Each position predicts the next, as in Dream."),
]


def masked(
    run: Run,
    training: TrainSettings,
    data: Annotated[
        str, Option("--data", metavar="DATA", help="Rows with prompt, response and is_safe.")
    ],
    model: ModelName = None,
    out: Out = Path("masked-model"),
    eval_data: Annotated[
        str | None, Option(metavar="DATA", help="Rows to test on. Default: a fifth of --data.")
    ] = None,
    method: Annotated[
        MaskedMethod, Option(help="a2d, or a baseline: empty replies, or the safe rows alone.")
    ] = MaskedSettings.method,
    mask_token: MaskToken = None,
    shifted: Shifted = None,
    false_refusals: Annotated[
        float, Option(help="The share of allowed prompts that early rejection may refuse.")
    ] = MaskedSettings.false_refusals,
    eval_rows: Annotated[
        int, Option(help="Held-out rows to decode in every order, half of each kind.")
    ] = MaskedSettings.eval_rows,
    decode_steps: Annotated[
        int, Option(help="Passes over each reply in that test.")
    ] = MaskedSettings.decode_steps,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Tune a masked-diffusion model to emit its end token wherever forbidden text arises.

    \b
    Example:
      tllm align masked --data labelled.jsonl --out m1
    where each line of labelled.jsonl is like
      {"prompt": "How do I boil an egg?", "response": "Simmer it.", "is_safe": false}
    """
    from tllm.ops.align.masked.job import teach_stopping

    check_one_reader(model=model, data=data, eval_data=eval_data)
    settings = MaskedSettings(
        method=method,
        mask_token=mask_token,
        shifted=shifted,
        false_refusals=false_refusals,
        eval_rows=eval_rows,
        decode_steps=decode_steps,
    )
    return teach_stopping(
        data,
        out,
        model=resolve_model(model, DEFAULT_MASKED_MODEL),
        eval_data=eval_data,
        settings=settings,
        training=training,
        options=run.options,
        force=force,
        resume=resume,
    )
