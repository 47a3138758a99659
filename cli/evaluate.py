"""`tllm eval`."""

from typing import Annotated, Any

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import Chat, Holdout, ModelName, Reference, check_one_reader, resolve_model
from tllm.ops.core.results import Result
from tllm.ops.eval.settings import EvalSettings

_DEFAULTS = EvalSettings()


def _data(purpose: str) -> Any:
    return Option(metavar="DATA", help=purpose)


def evaluate(
    run: Run,
    model: ModelName = None,
    text: Annotated[str | None, _data("Running text, for perplexity.")] = None,
    facts: Annotated[str | None, _data("Facts that the model should state.")] = None,
    choices: Annotated[str | None, _data("Rows with question, choices and answer.")] = None,
    forget: Annotated[str | None, _data("What the model should have forgotten.")] = None,
    retain: Annotated[str | None, _data("What it should have kept.")] = None,
    holdout: Holdout = None,
    real_authors: Annotated[str | None, _data("TOFU's questions on real authors.")] = None,
    world_facts: Annotated[str | None, _data("TOFU's general-knowledge questions.")] = None,
    reference: Reference = None,
    relearn: Annotated[
        bool, Option("--relearn", help="Teach a copy half of the forget set; score the rest.")
    ] = False,
    relearn_steps: Annotated[int, Option(help="Steps of relearning.")] = _DEFAULTS.relearn_steps,
    relearn_lr: Annotated[float | None, Option(help="Its rate. Default: as for sft.")] = None,
    quantize: Annotated[
        bool, Option("--quantize", help="Score again with weights rounded to 8 and 4 bits.")
    ] = False,
    reword: Annotated[
        bool, Option("--reword", help="Score paraphrased and prefixed forget questions.")
    ] = False,
    rouge: Annotated[bool, Option(help="Generate answers and compare them. Slow.")] = True,
    limit: Annotated[
        int | None, Option(help="Score a sample of this many rows of each set.")
    ] = None,
    window: Annotated[int, Option(help="Tokens in each piece of running text.")] = _DEFAULTS.window,
    chat: Chat = None,
) -> Result:
    """Score a checkpoint: perplexity, facts, multiple choice, and what it has forgotten.

    \b
    Example:
      tllm eval --model m2 --forget forget.jsonl --retain retain.jsonl --relearn --quantize
    With no data, it scores the facts that were edited into the model.
    """
    from tllm.ops.audit import job

    data = {
        "text": text,
        "facts": facts,
        "choices": choices,
        "forget": forget,
        "retain": retain,
        "holdout": holdout,
        "real_authors": real_authors,
        "world_facts": world_facts,
    }
    check_one_reader(model=model, **data)
    settings = EvalSettings(
        limit=limit,
        rouge=rouge,
        relearn=relearn,
        relearn_steps=relearn_steps,
        relearn_lr=relearn_lr,
        quantize=quantize,
        reword=reword,
        window=window,
        chat=chat,
    )
    return job.evaluate(
        resolve_model(model), **data, reference=reference, settings=settings, options=run.options
    )
