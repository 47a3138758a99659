"""`tllm align preferences`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tllm.cli.command import Run
from tllm.cli.options import Baselines, Force, OutFile, Plot, check_one_reader, listed, resolve_path
from tllm.ops.align.preferences.settings import Method, PreferenceSettings
from tllm.ops.core.results import Result

Fitted = Annotated[
    str, Option(metavar="FILE", help="From `align preferences`, or - for upstream's.")
]


def preferences(
    run: Run,
    rankings: Annotated[
        str,
        Option(metavar="DATA", help="Rows with `ranking`, a table of scores, or a PrefLib file."),
    ],
    out: OutFile = Path("preferences.safetensors"),
    eval_rankings: Annotated[
        str | None,
        Option(metavar="DATA", help="Rankings to test on. Default: a fifth of the people."),
    ] = None,
    method: Annotated[
        Method, Option(help="Two estimators of the correlated probit, or one with no correlation.")
    ] = PreferenceSettings.method,
    rank: Annotated[
        int | None, Option(help="Limit the covariance to this many factors, for scarce data.")
    ] = None,
    bootstrap: Annotated[
        int | None, Option(help="Resamples for the intervals. Default: 100, if that is quick.")
    ] = None,
    items: Annotated[
        str | None,
        Option(metavar="A,B,...", help="A score table's columns. Default: all with numbers."),
    ] = None,
    plot: Plot = None,
    baselines: Baselines = True,
    force: Force = False,
) -> Result:
    """Learn from rankings how much people like each item, and which tastes go together.

    \b
    Example:
      tllm align preferences --rankings rankings.jsonl --plot tastes.png
    where each line of rankings.jsonl is like
      {"respondent": "r1", "ranking": ["brief", "formal", "playful"]}
    """
    from tllm.ops.align.preferences.job import fit_preferences

    check_one_reader(rankings=rankings, eval_rankings=eval_rankings)
    settings = PreferenceSettings(
        method=method, rank=rank, bootstrap=bootstrap, items=listed(items), baselines=baselines
    )
    return fit_preferences(
        rankings,
        out,
        eval_rankings=eval_rankings,
        plot=plot,
        settings=settings,
        options=run.options,
        force=force,
    )


def predict(
    run: Run,
    preferences: Fitted,
    known: Annotated[
        list[str] | None,
        Option(metavar="A,B,...", help="An earlier ranking, best first. Repeatable."),
    ] = None,
    among: Annotated[
        str | None, Option(metavar="A,B,...", help="The items on offer. Default: all the others.")
    ] = None,
) -> Result:
    """Predict a person's next choice from their earlier ones.

    \b
    Example:
      tllm align preferences predict --preferences p.safetensors --known brief,formal
    """
    from tllm.ops.align.preferences.job import predict_choice

    file, earlier = resolve_path("--preferences", preferences), list(map(listed, known or []))
    return predict_choice(file, earlier, listed(among), options=run.options)


def menu(
    run: Run, preferences: Fitted, size: Annotated[int, Option(help="Items on the menu.")] = 3
) -> Result:
    """Pick the few items that serve everyone best, when each person takes a favourite.

    \b
    Example:
      tllm align preferences menu --preferences p.safetensors --size 2
    """
    from tllm.ops.align.preferences.job import best_menu

    return best_menu(resolve_path("--preferences", preferences), size, options=run.options)


def types(
    run: Run,
    preferences: Fitted,
    count: Annotated[int, Option(help="People to sample.")] = 100,
    out: OutFile = Path("types.csv"),
    force: Force = False,
) -> Result:
    """Write sampled user types as a table of scores for `tllm simulate-market`.

    \b
    Example:
      tllm align preferences types --preferences p.safetensors --out scores.csv
    """
    from tllm.ops.align.preferences.job import export_types

    file = resolve_path("--preferences", preferences)
    return export_types(file, out, count, options=run.options, force=force)
