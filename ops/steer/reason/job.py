"""The `steer reason` operation: check the input, choose a back end, answer each question."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import TllmError, refuse_all
from tllm.ops.core.generation.connection import EndpointSettings
from tllm.ops.core.generation.endpoint import Endpoint
from tllm.ops.core.generation.replies import Backend, ContextOverflow, Flaw
from tllm.ops.core.lifecycle.memory import to_generate
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.outputs import output_file, publish_file
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions, unnamed_model
from tllm.ops.core.progress import log, progress, warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, Emit, MainModel, Place
from tllm.ops.core.storage.cache import cache_folder, digest
from tllm.ops.core.uncertainty import uncertainty, values
from tllm.ops.steer.reason import prompts, rows
from tllm.ops.steer.reason.finished import Finished, finished_answers
from tllm.ops.steer.reason.questions import Question, Reward, make_judges, read_questions
from tllm.ops.steer.reason.rows import METRICS, Row
from tllm.ops.steer.reason.settings import ReasonSettings

_MAKE_ROOM = "Shorten the question, or lower --max-new-tokens."


@operation("steer reason", METRICS)
def reason(
    questions: Data,
    out: Place | None = None,
    *,
    model: MainModel | None = None,
    endpoint: EndpointSettings | None = None,
    reward: str | Reward = "majority",
    settings: ReasonSettings = ReasonSettings(),
    options: RunOptions = RunOptions(),
    on_row: Emit = lambda _: None,
    traces: bool = False,
    batch_size: PositiveInt = 32,
    force: bool = False,
    resume: bool = False,
) -> Result:
    """Answer each question. Rows go to `on_row` in order as they finish, and to `out` at the end.

    Args:
        questions: Rows with `question`, and optionally `answer` and `id`.
        out: Write the rows to this file, and print a result line instead.
        model: A hub name or a folder, or the server's name for it. Default: $TLLM_MODEL, then a
            small chat model.
        endpoint: A server to ask, in place of a local model.
        reward: majority, oracle, none, or your own FILE.py:FUNCTION, which is run.
        on_row: Called with each row, in order.
        traces: Put every round's ideas and entropies in the rows.
        batch_size: Local samples run together.
    """
    with ExitStack() as stack:
        asked = read_questions(questions)
        judges = make_judges(reward, asked)
        file = None if out is None else output_file(out, [questions], _is_ours, force=force)
        if endpoint:  # many servers have no such penalty
            settings = settings.replace(repetition_penalty=settings.repetition_penalty or 1.0)
        else:
            backend, source = _local(model or unnamed_model(), asked, settings, options, batch_size)
        plan = _plan(settings, len(asked))
        if options.dry_run and endpoint:
            return planned(plan=plan)
        if options.dry_run:
            checkpoint, rows_at_once = (
                open_checkpoint(model or DEFAULT_MODEL, options.base),
                min(batch_size, settings.samples),
            )
            needed = to_generate(checkpoint, options, rows_at_once, settings.max_new_tokens)
            return planned(plan=plan, estimate=needed)
        if endpoint:
            server = Endpoint(endpoint, str(model or ""), chat=settings.chat is not False)
            backend = stack.enter_context(server)
            source = digest(server.model, endpoint.extra_body)
        named = reward if isinstance(reward, str) else getattr(reward, "__qualname__", "")
        run = digest(source, settings.model_dump(), named, options.seed)
        place = cache_folder() / "reason" / f"{digest(run, _name(questions))}.jsonl"
        place = file.path.with_name(f".{file.path.name}.progress") if file else place
        kept = stack.enter_context(finished_answers(place, resume=resume))

        def solve(question: Question) -> Row:
            return rows.answer(question, backend, settings, judges(question), options.seed)

        done = []
        workers = endpoint.concurrency if endpoint else 1
        for question, row in _answers(asked, solve, kept, run, workers):
            done.append(rows.labelled(question, row, traces=traces))
            on_row(done[-1])
        totals, accuracies = rows.measure(done)
        metrics = dict.fromkeys(METRICS) | totals | values(accuracies)
        _remark(done, settings, reward, server.flaws if endpoint else [])
    details = uncertainty(accuracies) | {"plan": plan}
    if file:
        content = "".join(json.dumps(row) + "\n" for row in done).encode()
        return publish_file(file, content, metrics, details)
    return Result(None, metrics, details)


def _name(questions: Data) -> str:
    return str(Path(questions).resolve()) if isinstance(questions, str | Path) else ""


def _is_ours(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        return {"question", "votes", "generations"} <= set(json.loads(file.readline(2**26)))
    return False


def _local(
    model: Place,
    questions: Sequence[Question],
    settings: ReasonSettings,
    options: RunOptions,
    batch_size: int,
) -> tuple[Backend, str]:
    """The back end, and a digest of what its replies depend on."""
    checkpoint = open_checkpoint(model, options.base)

    from tllm.ops.core.generation.local_replies import LocalBackend  # torch takes seconds to import

    backend, problems = LocalBackend(checkpoint, options, settings.chat, batch_size), []
    for question in questions:
        try:
            backend.encode(prompts.solving(question.text, []), settings.max_new_tokens)
        except ContextOverflow as error:
            problems.append(f"{question.where}: {error} {_MAKE_ROOM}")
    refuse_all(problems)
    return backend, checkpoint.weights_hash


def _plan(settings: ReasonSettings, questions: int) -> dict[str, Any]:
    generations, tokens = (questions * amount for amount in settings.cost())
    plan = {"questions": questions, "most_generations": generations, "most_tokens": tokens}
    log.info(f"This takes at most {generations:,} generations and {tokens:,} tokens.")
    if settings.baselines:
        others = sum(settings.replace(method=m).cost()[1] for m in ("single", "random"))
        vote = settings.token_budget or settings.cost()[1] + settings.max_new_tokens - 1
        plan["most_baseline_tokens"] = questions * (others + vote)
    return plan | settings.model_dump()


def _answers(
    questions: Sequence[Question],
    solve: Callable[[Question], Row],
    kept: Finished,
    run: str,
    workers: int,
) -> Iterator[tuple[Question, Row]]:
    """In order. Questions that overflow the context are reported once the rest are done."""

    def work(question: Question) -> Row | ContextOverflow:
        key = digest(run, question.text, question.expected)
        try:
            if (row := kept.get(key)) is None:
                kept.keep(key, row := solve(question))
        except ContextOverflow as error:
            return error
        return row

    problems = []
    with ThreadPool(workers) as pool, progress("Questions", len(questions)) as advance:
        results = pool.imap(work, questions) if workers > 1 else map(work, questions)
        try:
            for question, result in zip(questions, results, strict=True):
                if isinstance(result, ContextOverflow):
                    problems.append(
                        f"{question.where}: the context overflows: {result} {_MAKE_ROOM}"
                    )
                else:
                    yield question, result
                advance(1)
            refuse_all(problems)
        except TllmError as error:
            if not kept.count:
                raise
            remedy = f"{kept.count} finished answer(s) are kept: add --resume to go on from them."
            raise type(error)(f"{error}\n{remedy}") from error


def _remark(
    done: Sequence[Row], settings: ReasonSettings, reward: str | Reward, flaws: Sequence[Flaw]
) -> None:
    if count := sum(row["answer"] is None for row in done):
        warn(f"{count} question(s) got no readable answer. See their solutions with --traces.")
    if count := sum(row["truncated"] for row in done):
        warn(f"{count} final solution(s) were cut off. Raise --max-new-tokens.")
    if any(row["evicted"] for row in done):
        warn("The context filled up, so the oldest ideas were dropped.")
    short = sum(row["rounds"] < settings.rounds for row in done)
    if short and settings.method in {"me-icpo", "random"}:
        warn(f"--token-budget ended {short} question(s) before round {settings.rounds}.")
    for flaw in flaws:
        warn(flaw.value)
    if reward == "oracle":
        warn("--reward oracle shows the model which answers are right, so accuracy is inflated.")
