"""`tllm simulate-market`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import (
    Force,
    ModelName,
    Out,
    Plot,
    Resume,
    check_one_reader,
    listed,
    named,
    numbers,
    resolve_model,
)
from tllm.ops.core.errors import InputError
from tllm.ops.core.results import Result
from tllm.ops.core.training.settings import TrainSettings
from tllm.ops.market.settings import EntrySettings, MarketSettings, Scheme

Platforms = Annotated[int, Option(help="How many platforms each pick a model.")]
Weights = Annotated[
    str | None, Option(metavar="A=0.8,B=0.2", help="The user types' sizes. Default: equal.")
]
Temperature = Annotated[
    float, Option(help="Of users' softmax choice, in units of score. 0 is hard choice.")
]
TypeData = Annotated[
    list[str] | None, Option(metavar="TYPE=DATA", help="A user type's text. Repeatable.")
]


def simulate_market(
    run: Run,
    scores: Annotated[
        str | None,
        Option(metavar="DATA", help="A table: each model's name, and a score for each type."),
    ] = None,
    platforms: Platforms = MarketSettings.platforms,
    weights: Weights = None,
    types: Annotated[
        str | None, Option(metavar="A,B,...", help="The columns to use. Default: all with numbers.")
    ] = None,
    top: Annotated[int | None, Option(help="Keep only this many models, by mean score.")] = None,
    temperature: Temperature = MarketSettings.temperature,
    model: Annotated[
        list[str] | None,
        Option(
            "--model", metavar="MODEL", help="In place of --scores: one to measure. Repeatable."
        ),
    ] = None,
    data: TypeData = None,
    sweep: Annotated[
        str | None,
        Option(metavar="2,3,4", help="Also let the models arrive in turn, with so many platforms."),
    ] = None,
    plot: Plot = None,
    force: Force = False,
) -> Result:
    """Find which models competing platforms would pick, and how well users then fare.

    \b
    Example:
      tllm simulate-market --scores scores.csv --platforms 3
    """
    from tllm.ops.market import job

    check_one_reader(scores=scores, model=model)
    if not all(count.is_integer() for count in numbers("sweep", sweep)):
        raise InputError("--sweep lists numbers of platforms, which are whole.")
    return job.simulate_market(
        scores,
        models=list(map(resolve_model, model or [])),
        data=named("data", data),
        sweep=list(map(int, numbers("sweep", sweep))),
        plot=plot,
        settings=MarketSettings(
            platforms=platforms,
            weights=weights,
            types=listed(types),
            top=top,
            temperature=temperature,
        ),
        options=run.options,
        force=force,
    )


def enter(
    run: Run,
    training: TrainSettings,
    incumbent: Annotated[list[str], Option(metavar="MODEL", help="A rival. Repeatable.")],
    data: TypeData = None,
    model: ModelName = None,
    out: Out = Path("entrant"),
    scheme: Annotated[
        Scheme, Option(help="The paper's two schemes, or the baseline: the users' own mixture.")
    ] = EntrySettings.scheme,
    pull: Annotated[
        float, Option(help="λ, the entry objective's weight in the gradient scheme.")
    ] = EntrySettings.pull,
    limit: Annotated[
        int, Option(help="The most examples of a type that a score is measured on.")
    ] = EntrySettings.limit,
    platforms: Platforms = MarketSettings.platforms,
    weights: Weights = None,
    temperature: Temperature = MarketSettings.temperature,
    force: Force = False,
    resume: Resume = False,
) -> Result:
    """Train a model to win users from the incumbents, and solve the market again.

    \b
    Example:
      tllm simulate-market enter --incumbent m1 --incumbent m2 \\
        --data coders=code.jsonl --data lawyers=law.jsonl --out entrant
    """
    from tllm.ops.market.job import enter_market

    check_one_reader(model=model, incumbent=incumbent)
    return enter_market(
        list(map(resolve_model, incumbent)),
        named("data", data),
        out,
        model=resolve_model(model),
        entry=EntrySettings(scheme=scheme, pull=pull, limit=limit),
        settings=MarketSettings(platforms=platforms, weights=weights, temperature=temperature),
        training=training,
        options=run.options,
        force=force,
        resume=resume,
    )
