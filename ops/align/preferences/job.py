"""The preferences operations. None needs torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import ndtr

from tllm.ops.align.preferences import files, fitting
from tllm.ops.align.preferences.choosing import choose_menu, draw, menu_value
from tllm.ops.align.preferences.orders import Counts, Orders, check_compared, item_names
from tllm.ops.align.preferences.reading import Ranking, read_rankings
from tllm.ops.align.preferences.settings import PreferenceSettings
from tllm.ops.core.data.records import Data
from tllm.ops.core.errors import InputError, refuse_all
from tllm.ops.core.lifecycle.outputs import Place, planned
from tllm.ops.core.lifecycle.plots import plot_file
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import collecting_warnings, warn
from tllm.ops.core.results import Result, parse_requirements, unmet
from tllm.ops.core.storage.publishing import OutputFile

_METRICS = ("loss", "accuracy", "loss_gain", "accuracy_gain", "respondents", "triples")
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


def fit_preferences(
    rankings: Data,
    out: Place,
    *,
    eval_rankings: Data | None = None,
    plot: Place | None = None,
    settings: PreferenceSettings | None = None,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write to `out` the means and covariance of people's utilities for the ranked items.

    `rankings` is a path or a list of mappings. The rest are the flags of `tllm align preferences`.
    """
    settings, options = settings or PreferenceSettings(), options or RunOptions()
    requirements, seed = parse_requirements(options.require, _METRICS), options.seed
    file = OutputFile(Path(out).expanduser().resolve(), force, files.holds_model)
    file.check((rankings, eval_rankings))
    picture = None if plot is None else plot_file(plot, force, _PLOTTER)
    with collecting_warnings() as warnings:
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
            return replace(planned(_METRICS, items=items, **sizes), warnings=warnings)
        known = fitting.estimators(counts, settings)
        method = settings.method if settings.method in known else "independent"
        taught, unseen, tested = _split(orders, rows, given, items, seed)
        table: list[dict[str, Any]] = []
        if unseen.total and taught.total and bool(len(taught.triples)) == bool(sizes["triples"]):
            rivals = {method: known[method]} | (known if settings.baselines else {})
            table = fitting.compare(
                rivals, taught, unseen, fitting.queries(tested, items, seed), seed
            )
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
        failures = unmet(requirements, metrics)
        place = file.publish(files.model_bytes(items, method, arrays), accepted=not failures)
        if picture:
            drawing = files.draw_model(
                items, model, arrays.get("means_interval"), correlated, _PLOTTER
            )
            details["plot"] = str(picture.publish(drawing))
        return Result(None if failures else place, metrics, details, warnings, failures)


def predict_choice(
    preferences: Place,
    known: Sequence[Sequence[str]] = (),
    among: Sequence[str] = (),
    *,
    options: RunOptions | None = None,
) -> Result:
    """Which of `among` a person will pick, given their `known` rankings. Default: of the rest."""
    options = options or RunOptions()
    requirements = parse_requirements(options.require, ["probability"])
    with collecting_warnings() as warnings:
        fitted = files.read_model(preferences)
        earlier = [fitted.numbers(ranking, "known") for ranking in known]
        rest = [n for n in range(len(fitted.items)) if not any(n in row for row in earlier)]
        if len(offered := fitted.numbers(among, "among") or rest) < 2:
            raise InputError("A choice needs two items or more. Name them with --among.")
        if options.dry_run:
            return planned(("choice", "probability"), among=len(offered))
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
        return Result(None, metrics, {"table": table}, warnings, unmet(requirements, metrics))


def best_menu(preferences: Place, size: int, *, options: RunOptions | None = None) -> Result:
    """The `size` items that leave people best off when each picks a favourite among them."""
    options = options or RunOptions()
    requirements = parse_requirements(options.require, ("value", "top_means_value"))
    with collecting_warnings() as warnings:
        fitted = files.read_model(preferences)
        if not 1 <= size <= len(fitted.items):
            raise InputError(f"--size must be from 1 to {len(fitted.items)}, the number of items.")
        if options.dry_run:
            return planned(("menu", "value", "top_means_value"), items=len(fitted.items))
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
        return Result(None, metrics, details, warnings, unmet(requirements, metrics))


def export_types(
    preferences: Place,
    out: Place,
    count: int = 100,
    *,
    options: RunOptions | None = None,
    force: bool = False,
) -> Result:
    """Write sampled people as a table for `tllm simulate-market`. A score is Φ of a utility."""
    options = options or RunOptions()
    requirements = parse_requirements(options.require, ("items", "types"))
    if not 1 <= count <= _DRAWS:
        raise InputError(f"--count must be from 1 to {_DRAWS}.")
    file = OutputFile(Path(out).expanduser().resolve(), force, files.holds_types)
    file.check([preferences])
    with collecting_warnings() as warnings:
        fitted = files.read_model(preferences)
        metrics = {"items": len(fitted.items), "types": count}
        if options.dry_run:
            return Result(None, metrics, {"dry_run": True})
        utilities = draw(fitted.model, [], count, np.random.default_rng(options.seed))[0]
        failures = unmet(requirements, metrics)
        place = file.publish(
            files.types_bytes(fitted.items, ndtr(utilities.T)), accepted=not failures
        )
        return Result(None if failures else place, metrics, {}, warnings, failures)
