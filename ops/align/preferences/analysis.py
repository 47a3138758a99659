"""The work of the preferences operations, once their input is read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from tllm.ops.align.preferences import files, fitting
from tllm.ops.align.preferences.choosing import choose_menu, draw, menu_value
from tllm.ops.align.preferences.orders import Counts, Orders, check_compared, item_names
from tllm.ops.align.preferences.reading import Ranking
from tllm.ops.align.preferences.settings import PreferenceSettings
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.lifecycle.operation import current_call, planned
from tllm.ops.core.lifecycle.outputs import publish_file
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import Place
from tllm.ops.core.storage.publishing import OutputFile

PLOTTER = "tllm align preferences"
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


def fit(
    rows: list[Ranking],
    given: list[Ranking],
    settings: PreferenceSettings,
    options: RunOptions,
    file: OutputFile,
    picture: OutputFile | None,
) -> Result:
    """`given` are rankings to test on, if the user has any."""
    seed = options.seed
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
    metrics |= dict.fromkeys(current_call().metrics) | (_gains(table) if table else {}) | sizes
    details: dict[str, Any] = {"method": method, "table": table}
    if correlated:
        spread = arrays.get("correlation_interval")
        details["most_correlated"] = fitting.most_correlated(model, items, spread)
        details["independent_correlation"] = -1 / (len(items) - 1)
    if picture:
        drawing = files.draw_model(items, model, arrays.get("means_interval"), correlated, PLOTTER)
        details["plot"] = str(picture.publish(drawing))
    return publish_file(file, files.model_bytes(items, method, arrays), metrics, details)


def predict(
    preferences: Place, known: Sequence[Sequence[str]], among: Sequence[str], options: RunOptions
) -> Result:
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


def menu(preferences: Place, size: int, options: RunOptions) -> Result:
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


def sample_types(preferences: Place, count: int, options: RunOptions, file: OutputFile) -> Result:
    fitted = files.read_model(preferences)
    metrics = {"items": len(fitted.items), "types": count}
    if options.dry_run:
        return Result(None, metrics, {"dry_run": True})
    utilities = draw(fitted.model, [], count, np.random.default_rng(options.seed))[0]
    return publish_file(file, files.types_bytes(fitted.items, ndtr(utilities.T)), metrics, {})
