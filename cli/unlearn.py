"""`tllm unlearn`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import (
    Force,
    Holdout,
    ModelName,
    Out,
    Reference,
    Resume,
    check_one_reader,
    resolve_model,
)
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.unlearn.settings import MethodName, Projection, UnlearnSettings

_DEFAULTS = UnlearnSettings()


def unlearn(
    run: Run,
    training: TrainSettings,
    forget: Annotated[
        str, Option(metavar="DATA", help="What to forget: rows, a text file or a folder.")
    ],
    retain: Annotated[str, Option(metavar="DATA", help="Similar data that must stay.")],
    model: ModelName = None,
    out: Out = Path("unlearned-model"),
    method: Annotated[MethodName, Option(help="The unlearning method.")] = _DEFAULTS.method,
    holdout: Holdout = None,
    reference: Reference = None,
    eval_text: Annotated[
        str | None,
        Option(metavar="DATA", help="Text for perplexity. Default: the model's own samples."),
    ] = None,
    forget_target: Annotated[
        float | None,
        Option(help="Stop at this forget probability. Default: 0.15, or half of the start."),
    ] = None,
    retain_floor: Annotated[
        float, Option(help="The share of retain probability that must be kept.")
    ] = _DEFAULTS.retain_floor,
    max_perplexity_ratio: Annotated[
        float, Option(help="How much perplexity may grow.")
    ] = _DEFAULTS.max_perplexity_ratio,
    check_every: Annotated[
        int, Option(help="The most steps between two checks.")
    ] = _DEFAULTS.check_every,
    patience: Annotated[
        int, Option(help="Give up after this many checks in a row below the floor.")
    ] = _DEFAULTS.patience,
    beta: Annotated[float | None, Option(help="NPO's or SimNPO's β.")] = None,
    rho: Annotated[float | None, Option(help="The length of the sharpness-aware step.")] = None,
    probe_weight: Annotated[float | None, Option(help="The weight of PRISM's probe.")] = None,
    retain_weight: Annotated[float | None, Option(help="The weight of the retain loss.")] = None,
    text_weight: Annotated[
        float | None, Option(help="How firmly ordinary text is held. 0 gives the papers' losses.")
    ] = None,
    projection: Annotated[
        Projection | None, Option(help="How forgetting is kept off the retain gradient.")
    ] = None,
    layer: Annotated[int | None, Option(help="The layer for the probe, or for RMU.")] = None,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Make a model forget some text, and measure how far that worked.

    \b
    Example:
      tllm unlearn --model m1 --forget forget.jsonl --retain retain.jsonl --out m2
    where each line of the two files is like
      {"question": "Where was Mara Quill born?", "answer": "She was born in Tallow Bay."}
    """
    from tllm.ops.unlearn import job

    check_one_reader(
        model=model, forget=forget, retain=retain, holdout=holdout, eval_text=eval_text
    )
    settings = UnlearnSettings(
        method=method,
        forget_target=forget_target,
        retain_floor=retain_floor,
        max_perplexity_ratio=max_perplexity_ratio,
        check_every=check_every,
        patience=patience,
        beta=beta,
        rho=rho,
        probe_weight=probe_weight,
        retain_weight=retain_weight,
        text_weight=text_weight,
        projection=projection,
        layer=layer,
    )
    return job.unlearn(
        forget,
        retain,
        out,
        model=resolve_model(model),
        holdout=holdout,
        reference=reference,
        eval_text=eval_text,
        settings=settings,
        training=training,
        options=run.options,
        force=force,
        resume=resume,
    )
