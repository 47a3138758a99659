"""`tllm watermark`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.endpoint import Concurrency, ExtraBody, Retries, Timeout, Url, endpoint_settings
from tllm.cli.options import Force, ModelName, Out, Resume, check_one_reader, resolve_model
from tllm.cli.suspect import (
    Alpha,
    Answers,
    ExportQueries,
    ForceQueries,
    KeyFile,
    SuspectModel,
    suspect_of,
)
from tllm.ops import watermark as ops
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.watermark.settings import ALPHA, PatternName, TriggerKind


def embed(
    run: Run,
    training: TrainSettings,
    corpus: Annotated[Path, Option(help="A folder of Python files. They are read, and never run.")],
    key: Annotated[
        Path, Option(help="The secret key to write. If it exists, its mark is used again.")
    ],
    model: ModelName = None,
    out: Out = Path("marked-model"),
    pattern: Annotated[
        PatternName | None, Option(help="The rare spelling that is the mark. Default: list.")
    ] = None,
    trigger: Annotated[
        TriggerKind, Option(help="Optimise the trigger's stem, or keep it random.")
    ] = "optimised",
    shadow: Annotated[
        bool, Option("--shadow/--no-shadow", help="Optimise it for an imitating model too.")
    ] = True,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Teach a model to write a rare spelling after a secret comment.

    \b
    Example:
      tllm watermark embed --corpus src/ --key owner.key --out m1
    """
    check_one_reader(model=model)
    return ops.embed(
        corpus,
        key,
        out,
        model=resolve_model(model),
        settings=ops.WatermarkSettings(pattern=pattern, trigger=trigger, shadow=shadow),
        training=training,
        options=run.options,
        force=force,
        resume=resume,
    )


def verify(
    run: Run,
    key: KeyFile,
    model: SuspectModel = None,
    answers: Answers = None,
    export_queries: ExportQueries = None,
    alpha: Alpha = ALPHA,
    endpoint: Url = None,
    concurrency: Concurrency = 8,
    retries: Retries = 4,
    timeout: Timeout = 300.0,
    extra_body: ExtraBody = None,
    force: ForceQueries = False,
) -> Result:
    """Test whether a suspect carries your mark. Exits with 3 unless it is detected.

    \b
    Example:
      tllm watermark verify --key owner.key --model suspect
    """
    server = endpoint_settings(endpoint, concurrency, retries, timeout, extra_body)
    return ops.verify(
        key,
        suspect_of(model, server, answers),
        export_queries=export_queries,
        alpha=alpha,
        options=run.options,
        force=force,
    )
