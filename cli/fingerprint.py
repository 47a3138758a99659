"""`tllm fingerprint`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from tllm.cli.command import Run
from tllm.cli.endpoint import Concurrency, ExtraBody, Retries, Timeout, Url, endpoint_settings
from tllm.cli.options import ModelName, check_one_reader, resolve_model
from tllm.cli.suspect import (
    Alpha,
    Answers,
    ExportQueries,
    ForceQueries,
    KeyFile,
    SuspectModel,
    suspect_of,
)
from tllm.ops import fingerprint as ops
from tllm.ops.core.results import Result
from tllm.ops.fingerprint.settings import ALPHA, Method

_D = ops.FingerprintSettings()


def create(
    run: Run,
    key: KeyFile,
    independent: Annotated[
        list[str],
        Option(metavar="MODEL", help="An unrelated model, or a folder of them. Repeatable."),
    ],
    model: ModelName = None,
    copy: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="A snapshot or known copy of your model. Repeatable."),
    ] = None,
    method: Annotated[Method, Option(help="LiteGuard, or one of its baselines.")] = _D.method,
    queries: Annotated[int, Option(help="How many a suspect is asked.")] = _D.queries,
    pool: Annotated[int, Option(help="Random strings to choose them from.")] = _D.pool,
    corpus: Annotated[
        str | None, Option(metavar="DATA", help="Text whose words make the strings.")
    ] = None,
    steps: Annotated[int, Option(help="Steps for the verifiers, and for images.")] = _D.steps,
    fit: Annotated[
        int | None, Option(help="Fit on the first so many independent models; the rest calibrate.")
    ] = None,
    snapshots: Annotated[
        bool,
        Option("--snapshots/--no-snapshots", help="Enlarge both sets with snapshots and copies."),
    ] = True,
    force: Annotated[bool, Option("--force", help="Replace a fingerprint key.")] = False,
) -> Result:
    """Make a secret key that recognises a model. The model is not changed.

    \b
    Example:
      tllm fingerprint create --model m1 --independent others/ --key m1.key
    """
    check_one_reader(model=model, corpus=corpus)
    settings = ops.FingerprintSettings(
        method=method, queries=queries, pool=pool, steps=steps, fit=fit, snapshots=snapshots
    )
    return ops.create(
        key,
        independent,
        model=resolve_model(model),
        copies=copy or (),
        corpus=corpus,
        settings=settings,
        options=run.options,
        force=force,
    )


def verify(
    run: Run,
    key: KeyFile,
    model: SuspectModel = None,
    answers: Answers = None,
    export_queries: ExportQueries = None,
    access: Annotated[
        Literal["scores", "answers"] | None,
        Option(help="What to read. Default: a checkpoint's scores, and otherwise answers."),
    ] = None,
    alpha: Alpha = ALPHA,
    endpoint: Url = None,
    concurrency: Concurrency = 8,
    retries: Retries = 4,
    timeout: Timeout = 300.0,
    extra_body: ExtraBody = None,
    force: ForceQueries = False,
) -> Result:
    """Test whether a suspect comes from your model. Exits with 3 unless it is detected.

    \b
    Example:
      tllm fingerprint verify --key m1.key --model suspect
    """
    server = endpoint_settings(endpoint, concurrency, retries, timeout, extra_body)
    return ops.verify(
        key,
        suspect_of(model, server, answers),
        export_queries=export_queries,
        access=access,
        alpha=alpha,
        options=run.options,
        force=force,
    )


def similarity(
    run: Run,
    model: Annotated[
        list[str], Option("--model", metavar="MODEL", help="A causal model. Give two or more.")
    ],
    prompts: Annotated[str, Option(metavar="DATA", help="Benign prompts; a few hundred or more.")],
    k: Annotated[int | None, Option(help="Neighbours. Default: 1% of prompts, 10 to 100.")] = None,
    depth: Annotated[float, Option(help="Which layer, as a share of each model's.")] = 0.8,
    chat: Annotated[bool, Option("--chat", help="Apply each model's chat template.")] = False,
    plot: Annotated[Path | None, Option(help="Draw a heat map in this PNG.")] = None,
    force: Annotated[bool, Option("--force", help="Replace a --plot that tllm drew.")] = False,
) -> Result:
    """Measure how alike models' representations are.

    \b
    Example:
      tllm fingerprint similarity --model m1 --model m2 --prompts benign.jsonl > alike.json
    """
    check_one_reader(model=model, prompts=prompts)
    return ops.similarity(
        list(map(resolve_model, model)),
        prompts,
        k=k,
        depth=depth,
        chat=chat,
        plot=plot,
        options=run.options,
        force=force,
    )


def transfer(
    run: Run,
    outcomes: Annotated[
        str | None,
        Option(metavar="DATA", help="Rows with model, case_id and score; perhaps sample, family."),
    ] = None,
    similarity: Annotated[
        str | None, Option(metavar="FILE", help="The result of `fingerprint similarity`, or -.")
    ] = None,
    threshold: Annotated[float, Option(help="The score at which a case has succeeded.")] = 0.5,
) -> Result:
    """From your own red-team scores, find which models to test again when one fails.

    \b
    Example:
      tllm fingerprint transfer --outcomes scores.csv --similarity alike.json
    """
    check_one_reader(outcomes=outcomes, similarity=similarity)
    return ops.transfer(outcomes, similarity=similarity, threshold=threshold, options=run.options)
