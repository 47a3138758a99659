"""The preferences operations. None needs torch."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt
from scipy.special import ndtr

from tllm.ops.align.preferences import files, fitting
from tllm.ops.align.preferences.choosing import choose_menu, draw, menu_value
from tllm.ops.align.preferences.orders import Counts, Orders, check_compared, item_names
from tllm.ops.align.preferences.reading import Ranking, read_rankings
from tllm.ops.align.preferences.settings import PreferenceSettings
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.lifecycle.outputs import output_file, publish_file
from tllm.ops.core.lifecycle.plots import plot_file
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Data, Flag, Names, Place, Plot

_METRICS = ("loss", "accuracy", "loss_gain", "accuracy_gain", "respondents", "triples")
_Fitted = Annotated[Place, Flag("FILE", stdin="upstream")]
_PLOTTER = "tllm align preferences"
_DRAWS, _FEWEST_TO_SPLIT = 20_000, 10


def _split(
    orders: Orders, rankings: list[Ranking], given: list[Ranking], items: list[str], seed: int
) -> tuple[Counts, Counts, list[Ranking]]:
    """Counts to fit and to test on, and the test's rankings."""
    if given:
        return orders.counts(), Orders(given, items, seed).counts(), given
    count = orders.respondents // 5 * (orders.respondents >= _FEWEST_TO_SPLIT)
    held = np.random.default_rng(seed).permutation(orders.respondents) < count
    unseen = [rankings[row] for row in np.flatnonzero(held[orders.people])]
    return orders.counts((~held).astype(float)), orders.counts(held.astype(float)), unseen


def _gains(table: list[dict[str, Any]]) -> dict[str, Any]:
    """The first row's figures, and by how much they are better than Plackett-Luce's."""
    own, rival = table[0], next(row for row in table if row["method"] == fitting.PLACKETT_LUCE)
    lead = None if own["accuracy"] is None else own["accuracy"] - rival["accuracy"]
    gains = {"loss_gain": rival["loss"] - own["loss"], "accuracy_gain": lead}
    if gains["loss_gain"] < -0.01:
        warn("Plackett-Luce fits held-out respondents better. With few rankings, try --rank 1.")
    return {"loss": own["loss"], "accuracy": own["accuracy"]} | gains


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
    seed = options.seed
    file = output_file(out, (rankings, eval_rankings), files.holds_model, force=force)
    picture = None if plot is None else plot_file(plot, force, _PLOTTER)
    rows = read_rankings(rankings, settings.items)
    given = [] if eval_rankings is None else read_rankings(eval_rankings, settings.items)
    items = item_names(rows)
    refuse_all(
        [
            f"{r.where}: {min(odd)!r} is never compared in --rankings."
            for r in given
            if (odd := set(r.items).difference(items))
        ]
    )
    counts = (orders := Orders(rows, items, seed)).counts()
    check_compared(counts, rows, items)
    sizes = {"respondents": orders.respondents, "triples": int(counts.of_triples.sum())}
    if options.dry_run:
        return planned(items=items, **sizes)
    known = fitting.estimators(counts, settings)
    method = settings.method if settings.method in known else "independent"
    taught, unseen, tested = _split(orders, rows, given, items, seed)
    table: list[dict[str, Any]] = []
    if unseen.total and taught.total and bool(len(taught.triples)) == bool(sizes["triples"]):
        rivals = {method: known[method]} | (known if settings.baselines else {})
        table = fitting.compare(rivals, taught, unseen, fitting.queries(tested, items, seed), seed)
    else:
        warn("There are too few respondents to hold some out, so the fit is untested.")
    model, correlated = known[method](counts), sizes["triples"] > 0
    arrays = {"means": model.means, "covariance": model.covariance}
    arrays |= fitting.intervals(known[method], orders, settings.bootstrap, seed)
    arrays = {name: x for name, x in arrays.items() if correlated or name.startswith("means")}
    metrics = {"items": items, "means": model.means.tolist()}
    metrics |= {"covariance": model.covariance.tolist() if correlated else None}
    metrics |= dict.fromkeys(_METRICS) | (_gains(table) if table else {}) | sizes
    details: dict[str, Any] = {"method": method, "table": table}
    if correlated:
        spread = arrays.get("correlation_interval")
        details["most_correlated"] = fitting.most_correlated(model, items, spread)
        details["independent_correlation"] = -1 / (len(items) - 1)
    if picture:
        drawing = files.draw_model(items, model, arrays.get("means_interval"), correlated, _PLOTTER)
        details["plot"] = str(picture.publish(drawing))
    return publish_file(file, files.model_bytes(items, method, arrays), metrics, details)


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
    fitted = files.read_model(preferences)
    earlier = [fitted.numbers(ranking, "known") for ranking in known]
    rest = [n for n in range(len(fitted.items)) if not any(n in row for row in earlier)]
    if len(offered := fitted.numbers(among, "among") or rest) < 2:
        raise InputError("A choice needs two items or more. Name them with --among.")
    if options.dry_run:
        return planned("choice", among=len(offered))
    chance, shares = np.random.default_rng(options.seed), []
    for rankings in (earlier, []):
        utilities, weights = draw(fitted.model, rankings, _DRAWS, chance)
        shares.append(np.bincount(utilities[:, offered].argmax(1), weights, len(offered)))
    if not shares[0].any():
        raise InputError("The --known rankings contradict each other. Drop the older one.")
    table = [
        {
            "item": fitted.items[offered[at]],
            "probability": shares[0][at],
            "everyone": shares[1][at],
        }
        for at in np.argsort(-shares[0])
    ]
    metrics = {"choice": table[0]["item"], "probability": table[0]["probability"]}
    return Result(None, metrics, {"table": table})


@operation("align preferences menu", ("value", "top_means_value"))
def best_menu(
    preferences: _Fitted, size: PositiveInt = 3, *, options: RunOptions = RunOptions()
) -> Result:
    """The `size` items that leave people best off when each picks a favourite among them.

    Args:
        preferences: From `align preferences`.
        size: Items on the menu.
    """
    fitted = files.read_model(preferences)
    if not 1 <= size <= len(fitted.items):
        raise InputError(f"--size must be from 1 to {len(fitted.items)}, the number of items.")
    if options.dry_run:
        return planned("menu", items=len(fitted.items))
    chance = np.random.default_rng(options.seed)
    menu, exhaustive = choose_menu(draw(fitted.model, [], _DRAWS, chance)[0], size)
    # Fresh draws, so that the choice does not flatter its own value.
    fresh, top = (
        draw(fitted.model, [], _DRAWS, chance)[0],
        np.argsort(-fitted.model.means)[:size].tolist(),
    )
    metrics = {"menu": [fitted.items[n] for n in menu], "value": menu_value(fresh, menu)}
    metrics["top_means_value"] = menu_value(fresh, top)
    details = {"top_means": [fitted.items[n] for n in top], "exhaustive": exhaustive}
    return Result(None, metrics, details)


@operation("align preferences types", ("items", "types"))
def export_types(
    preferences: _Fitted,
    out: Place,
    count: Annotated[int, Field(ge=1, le=_DRAWS)] = 100,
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
    file = output_file(out, [preferences], files.holds_types, force=force)
    fitted = files.read_model(preferences)
    metrics = {"items": len(fitted.items), "types": count}
    if options.dry_run:
        return Result(None, metrics, {"dry_run": True})
    utilities = draw(fitted.model, [], count, np.random.default_rng(options.seed))[0]
    return publish_file(file, files.types_bytes(fitted.items, ndtr(utilities.T)), metrics, {})
