"""`tllm align experts`."""

from pathlib import Path
from typing import Annotated, Literal, cast

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import (
    Chat,
    Force,
    Out,
    Plot,
    Resume,
    check_one_reader,
    listed,
    named,
    resolve_model,
)
from tllm.ops.align.experts.settings import MIXTURES, ExpertSettings, Mixture
from tllm.ops.core.results import Result

_REWARD = Option(
    metavar="NAME=SOURCE",
    help="Text to be likely, FILE.py[:FUNCTION], or MODEL[#LABEL]. Once for each objective.",
)
Bundle = Annotated[
    str, Option("--model", metavar="BUNDLE", help="From `align experts`, or - for upstream's.")
]
Preference = Annotated[
    str | None,
    Option(metavar="A=0.7,B=0.3", help="For a bundle: the objectives' weights. Default: equal."),
]
Prompts = Annotated[
    str | None, Option(metavar="DATA", help="Prompts to answer, for a reward model or function.")
]
Limit = Annotated[int, Option(help="The most rows that a score is measured on.")]
NewTokens = Annotated[int, Option(help="The longest answer that is judged.")]


def experts(
    run: Run,
    expert: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="An adapter or checkpoint tuned for it. Repeatable."),
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="The experts' base. Default: the adapters' own."),
    ] = None,
    out: Out = Path("experts"),
    reward: Annotated[list[str] | None, _REWARD] = None,
    prompts: Prompts = None,
    rank: Annotated[
        int, Option(help="The most for an extracted or merged expert.")
    ] = ExpertSettings.rank,
    prune: Annotated[
        float, Option(help="The share of a full checkpoint's update to zero first.")
    ] = ExpertSettings.prune,
    merge: Annotated[
        bool, Option("--merge/--no-merge", help="Add experts between the objectives.")
    ] = ExpertSettings.merge,
    steps: Annotated[int, Option(help="Optimiser steps for each router.")] = ExpertSettings.steps,
    lr: Annotated[float, Option(help="The routers' learning rate.")] = ExpertSettings.lr,
    batch_size: Annotated[
        int, Option(help="Rows of each objective in a step.")
    ] = ExpertSettings.batch_size,
    max_new_tokens: NewTokens = ExpertSettings.max_new_tokens,
    limit: Limit = ExpertSettings.limit,
    chat: Chat = None,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Bundle experts into one model for any trade-off. With rewards, train routers too.

    \b
    Example:
      tllm align experts --expert helpful=a1 --expert brief=a2 --out bundle
      tllm generate --model bundle --preference helpful=0.7,brief=0.3 "Why is the sky blue?"
    """
    from tllm.ops.align.experts.job import bundle_experts

    check_one_reader(model=model, prompts=prompts)
    settings = ExpertSettings(
        rank=rank,
        prune=prune,
        merge=merge,
        steps=steps,
        lr=lr,
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
        limit=limit,
        chat=chat,
    )
    return bundle_experts(
        named("expert", expert),
        out,
        model=model and resolve_model(model),
        rewards=named("reward", reward),
        prompts=prompts,
        settings=settings,
        options=run.options,
        force=force,
        resume=resume,
    )


def export(
    run: Run,
    model: Bundle,
    preference: Preference = None,
    mixture: Annotated[
        Literal["soup", "experts"], Option(help="Without the merged experts, or with them.")
    ] = "soup",
    out: Out = Path("mixed-model"),
    force: Force = False,
) -> Result:
    """Write one router-free mixture as a plain checkpoint.

    \b
    Example:
      tllm align experts export --model bundle --preference helpful=0.7,brief=0.3 --out m1
    """
    from tllm.ops.align.experts.job import export_mixture

    return export_mixture(
        resolve_model(model), preference, out, mixture=mixture, options=run.options, force=force
    )


def sweep(
    run: Run,
    model: Bundle,
    reward: Annotated[list[str], _REWARD],
    prompts: Prompts = None,
    mixtures: Annotated[str, Option(help="The mixtures to compare.")] = ",".join(MIXTURES),
    parts: Annotated[int, Option(min=1, max=100, help="Weights are multiples of 1 / this.")] = 4,
    plot: Plot = None,
    max_new_tokens: NewTokens = ExpertSettings.max_new_tokens,
    limit: Limit = ExpertSettings.limit,
    chat: Chat = None,
    force: Force = False,
) -> Result:
    """Measure the Pareto front and its hypervolume, beside Rewarded Soups and MOD.

    \b
    Example:
      tllm align experts sweep --model bundle --reward helpful=good.jsonl \\
        --reward brief=short.py --prompts prompts.jsonl --plot front.png
    """
    from tllm.ops.align.experts.job import sweep_preferences

    check_one_reader(model=model, prompts=prompts)
    return sweep_preferences(
        resolve_model(model),
        named("reward", reward),
        prompts=prompts,
        mixtures=cast(tuple[Mixture, ...], listed(mixtures)),
        parts=parts,
        plot=plot,
        settings=ExpertSettings(max_new_tokens=max_new_tokens, limit=limit, chat=chat),
        options=run.options,
        force=force,
    )
