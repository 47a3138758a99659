"""The preferences operations. None needs torch."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, PositiveInt

from tllm.ops.align.preferences.reading import read_rankings
from tllm.ops.align.preferences.settings import PreferenceSettings
from tllm.ops.core.lifecycle.operation import operation
from tllm.ops.core.lifecycle.outputs import output_file
from tllm.ops.core.lifecycle.plots import plot_file
from tllm.ops.core.options import RunOptions
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, Flag, Names, Place, Plot

_METRICS = ("loss", "accuracy", "loss_gain", "accuracy_gain", "respondents", "triples")
_Fitted = Annotated[Place, Flag("FILE", stdin="upstream")]


@operation("align preferences", _METRICS)
def fit_preferences(
    rankings: Data,
    out: Place,
    *,
    eval_rankings: Data | None = None,
    plot: Plot | None = None,
    settings: PreferenceSettings = PreferenceSettings(),
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write to `out` the means and covariance of people's utilities for the ranked items.

    Args:
        rankings: Rows with `ranking`, a table of scores, or a PrefLib file.
        out: The file to write. It appears whole or not at all.
        eval_rankings: Rankings to test on. Default: a fifth of the people.
    """
    from tllm.ops.align.preferences import analysis, files  # scipy is slow to import

    file = output_file(out, (rankings, eval_rankings), files.holds_model, force=force)
    picture = None if plot is None else plot_file(plot, force, analysis.PLOTTER)
    rows = read_rankings(rankings, settings.items)
    given = [] if eval_rankings is None else read_rankings(eval_rankings, settings.items)
    return analysis.fit(rows, given, settings, options, file, picture)


@operation("align preferences predict", ["probability"])
def predict_choice(
    preferences: _Fitted,
    known: Sequence[Names] = (),
    among: Names = (),
    *,
    options: RunOptions = RunOptions(),
) -> Result:
    """Which of `among` a person will pick, given their `known` rankings. Default: of the rest.

    Args:
        preferences: From `align preferences`.
        known: An earlier ranking, best first.
        among: The items on offer. Default: all the others.
    """
    from tllm.ops.align.preferences import analysis

    return analysis.predict(preferences, known, among, options)


@operation("align preferences menu", ("value", "top_means_value"))
def best_menu(
    preferences: _Fitted, size: PositiveInt = 3, *, options: RunOptions = RunOptions()
) -> Result:
    """The `size` items that leave people best off when each picks a favourite among them.

    Args:
        preferences: From `align preferences`.
        size: Items on the menu.
    """
    from tllm.ops.align.preferences import analysis

    return analysis.menu(preferences, size, options)


@operation("align preferences types", ("items", "types"))
def export_types(
    preferences: _Fitted,
    out: Place,
    count: Annotated[int, Field(ge=1, le=20_000)] = 100,
    *,
    options: RunOptions = RunOptions(),
    force: bool = False,
) -> Result:
    """Write sampled people as a table for `tllm simulate-market`. A score is Φ of a utility.

    Args:
        preferences: From `align preferences`.
        out: The file to write. It appears whole or not at all.
        count: People to sample.
    """
    from tllm.ops.align.preferences import analysis, files

    file = output_file(out, [preferences], files.holds_types, force=force)
    return analysis.sample_types(preferences, count, options, file)
