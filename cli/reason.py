"""`tllm steer reason`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run, Streamed
from tllm.cli.endpoint import Concurrency, ExtraBody, Retries, Timeout, Url, endpoint_settings
from tllm.cli.options import Chat, Force, ModelName, Resume, check_one_reader, resolve_model
from tllm.cli.output import show_row
from tllm.ops.core.progress import log
from tllm.ops.core.results import Result
from tllm.ops.steer.reason.settings import ReasonMethod, ReasonSettings

_D = ReasonSettings()


def reason(
    run: Run,
    questions: Annotated[
        str, Option(metavar="DATA", help="Rows with `question`, and optionally `answer` and `id`.")
    ],
    model: ModelName = None,
    out: Annotated[
        Path | None, Option(help="Write the rows to this file, and print a result line instead.")
    ] = None,
    method: Annotated[ReasonMethod, Option(help="ME-ICPO, or one of its baselines.")] = _D.method,
    baselines: Annotated[
        bool, Option("--baselines", help="Also run single, random, and vote at the same cost.")
    ] = False,
    reward: Annotated[
        str, Option(help="majority, oracle, none, or your own FILE.py:FUNCTION, which is run.")
    ] = "majority",
    rounds: Annotated[int, Option(help="Rounds, each of which keeps one idea.")] = _D.rounds,
    candidates: Annotated[int, Option(help="Solutions sampled in a round.")] = _D.candidates,
    lookahead: Annotated[int, Option(help="Samples that test each candidate.")] = _D.lookahead,
    samples: Annotated[int, Option(help="Solutions in the final vote.")] = _D.samples,
    token_budget: Annotated[
        int | None, Option(help="The most tokens to generate for a question.")
    ] = None,
    max_new_tokens: Annotated[int, Option(help="The longest solution.")] = _D.max_new_tokens,
    summary_tokens: Annotated[
        int, Option(help="The longest summary; with 0, an idea is only its answer.")
    ] = _D.summary_tokens,
    temperature: Annotated[float, Option(help="For solutions.")] = _D.temperature,
    top_p: Annotated[float, Option(help="Nucleus sampling.")] = _D.top_p,
    repetition_penalty: Annotated[
        float | None, Option(help="For a local model. Default: 1.1.")
    ] = None,
    traces: Annotated[
        bool, Option("--traces", help="Put every round's ideas and entropies in the rows.")
    ] = False,
    chat: Chat = None,
    batch_size: Annotated[int, Option(min=1, help="Local samples run together.")] = 32,
    endpoint: Url = None,
    concurrency: Concurrency = 8,
    retries: Retries = 4,
    timeout: Timeout = 300.0,
    extra_body: ExtraBody = None,
    force: Force = False,
    resume: Resume = False,
) -> Result | Streamed:
    """Answer questions with ME-ICPO. Prints one JSON line for each. Try --dry-run for the cost.

    \b
    Example:
      tllm steer reason --questions q.jsonl --endpoint http://127.0.0.1:8000/v1
    where each line of q.jsonl is like
      {"question": "A shelf holds 3 rows of 4 jars. How many jars?", "answer": "12"}
    """
    from tllm.ops.steer.reason import job

    check_one_reader(model=model, questions=questions)
    settings = ReasonSettings(
        method=method,
        rounds=rounds,
        candidates=candidates,
        lookahead=lookahead,
        samples=samples,
        max_new_tokens=max_new_tokens,
        summary_tokens=summary_tokens,
        temperature=temperature,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        token_budget=token_budget,
        baselines=baselines,
        chat=chat,
    )
    server = endpoint_settings(endpoint, concurrency, retries, timeout, extra_body)
    result = job.reason(
        questions,
        out,
        model=model if server and model != "-" else resolve_model(model),
        endpoint=server,
        reward=reward,
        settings=settings,
        options=run.options,
        on_row=(lambda _: None) if out else show_row,
        traces=traces,
        batch_size=batch_size,
        force=force,
        resume=resume,
    )
    if out or run.options.dry_run:
        return result
    measured = ((name, value) for name, value in result.metrics.items() if value is not None)
    log.info(", ".join(f"{name} {round(value, 3):,}" for name, value in measured))
    return Streamed(result)
