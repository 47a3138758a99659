"""`tllm edit`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import Force, ModelName, Out, Resume, check_one_reader, resolve_model
from tllm.ops.core.errors import InputError
from tllm.ops.core.results import Result
from tllm.ops.edit.settings import EditSettings, MethodChoice, OnConflict, Recipe

_DEFAULTS = EditSettings()


def edit(
    run: Run,
    facts: Annotated[
        str,
        Option(
            metavar="DATA", help="Questions and answers, or statements: a file, - or hf://name."
        ),
    ],
    model: ModelName = None,
    out: Out = Path("edited-model"),
    system: Annotated[
        str | None, Option(help="The system prompt that the model will be used with.")
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="DATA", help="Prompts whose answers must not change.")
    ] = None,
    on_conflict: Annotated[
        OnConflict, Option(help="What to do when one prompt has two targets.")
    ] = _DEFAULTS.on_conflict,
    method: Annotated[
        MethodChoice, Option(help="auto: gated units for chat facts, and EAMET for statements.")
    ] = _DEFAULTS.method,
    recipe: Annotated[
        Recipe, Option(help="tllm's additions, or the method as published.")
    ] = _DEFAULTS.recipe,
    corpus: Annotated[
        str | None,
        Option(metavar="DATA", help="Text to protect. Default: the model's own samples."),
    ] = None,
    eval_text: Annotated[
        str | None,
        Option(metavar="DATA", help="Text for perplexity and prefixes. Default: held-out corpus."),
    ] = None,
    target_field: Annotated[
        str | None, Option(help="The field that holds the target, such as ZsRE's alt.")
    ] = None,
    chat: Annotated[
        bool | None,
        Option("--chat/--no-chat", help="Put prompts under the chat template. Default: questions."),
    ] = None,
    max_perplexity_ratio: Annotated[
        float | None, Option(help="The most that the edit may raise perplexity.")
    ] = None,
    collapse_ratio: Annotated[
        float, Option(help="Save nothing if perplexity grows by more than this.")
    ] = _DEFAULTS.collapse_ratio,
    drift_budget: Annotated[
        float | None, Option(help="More makes facts generalise further and costs more perplexity.")
    ] = None,
    layers: Annotated[str | None, Option(help="Layers to edit, such as 3,4 or 1-5.")] = None,
    covariance_weight: Annotated[
        float | None, Option(help="How much ordinary text outweighs one fact.")
    ] = None,
    clip: Annotated[
        float | None, Option(help="The largest shift, as a share of the state.")
    ] = None,
    steps: Annotated[int | None, Option(help="The most search steps for each fact.")] = None,
    alignment_weight: Annotated[
        float | None, Option(help="Scales EAMET's two terms; 1 is the paper's.")
    ] = None,
    finish: Annotated[
        bool | None, Option("--finish/--no-finish", help="Complete the edit in the last layer.")
    ] = None,
    batch_size: Annotated[int, Option(help="Subjects searched together.")] = _DEFAULTS.batch_size,
    reference: Annotated[
        bool, Option("--reference", help="Search plainly, one subject at a time. Slow; for checks.")
    ] = False,
    patch: Annotated[bool, Option("--patch", help="Save only the changed tensors.")] = False,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Write corrected facts into a model, and score the saved result.

    \b
    Example:
      tllm edit --facts faq.csv --out m1 --require 'efficacy>=0.9'
    where faq.csv has the columns Question and Answer. A Markdown FAQ works too, and so do
    statements, one a line, or JSON Lines such as
      {"subject": "Eiffel Tower", "prompt": "The Eiffel Tower is in", "target": "Rome"}
    """
    from tllm.ops.edit.job import edit_facts

    check_one_reader(model=model, facts=facts, corpus=corpus, eval_text=eval_text, keep=keep)
    settings = EditSettings(
        method=method,
        recipe=recipe,
        layers=None if layers is None else _parse_layers(layers),
        covariance_weight=covariance_weight,
        clip=clip,
        steps=steps,
        alignment_weight=alignment_weight,
        drift_budget=drift_budget,
        finish=finish,
        max_perplexity_ratio=max_perplexity_ratio,
        collapse_ratio=collapse_ratio,
        chat=chat,
        system=system,
        on_conflict=on_conflict,
        batch_size=batch_size,
        reference=reference,
    )
    return edit_facts(
        facts,
        out,
        model=resolve_model(model),
        settings=settings,
        options=run.options,
        corpus=corpus,
        eval_text=eval_text,
        keep=keep,
        target_field=target_field,
        patch=patch,
        force=force,
        resume=resume,
    )


def _parse_layers(text: str) -> tuple[int, ...]:
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(-?\d{1,4})(?:-(\d{1,4}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"--layers {text}: write numbers and ranges, such as 3,4 or 1-5.")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(layers)
