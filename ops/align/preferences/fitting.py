"""Compare the estimators on held-out respondents, and fit the chosen one with intervals."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import numpy as np

from tllm.ops.align.preferences.choosing import draw
from tllm.ops.align.preferences.logit import Logit, bradley_terry, plackett_luce
from tllm.ops.align.preferences.moments import moments
from tllm.ops.align.preferences.orders import Counts, Floats, Orders
from tllm.ops.align.preferences.probit import Likelihood, Probit
from tllm.ops.align.preferences.reading import Ranking
from tllm.ops.align.preferences.settings import PreferenceSettings
from tllm.ops.core.progress import progress, warn

Estimator = Callable[[Counts], Probit]
PLACKETT_LUCE = "plackett-luce"
_KNOWN, _QUERIES_A_RANKING, _MOST_QUERIES, _DRAWS = 4, 3, 4000, 400
_QUICK_ORDERS, _RESAMPLES = 3000, 100


def estimators(counts: Counts, settings: PreferenceSettings) -> dict[str, Estimator]:
    if not len(counts.triples):
        warn(
            "Pairs alone give only the means. A pair's odds depend on the difference of its means "
            "over its spread, and many covariances fit the same odds. Rank three items or more "
            "to learn correlations."
        )
        return {"independent": Likelihood(counts.items, 0, equal_spreads=True)}
    return {
        "likelihood": Likelihood(counts.items, settings.rank),
        "moments": moments,
        "independent": Likelihood(counts.items, 0),
    }


def queries(rankings: Sequence[Ranking], items: Sequence[str], seed: int) -> list[list[int]]:
    """The paper's task: up to four items in a person's order, then two more in that order."""
    chance, number, found = Random(seed), {name: at for at, name in enumerate(items)}, []
    for ranking in chance.sample(rankings, min(len(rankings), _MOST_QUERIES // _QUERIES_A_RANKING)):
        length = len(ranking.items)
        for _ in range(_QUERIES_A_RANKING * (length > 1)):
            places = chance.sample(range(length), min(length, _KNOWN + 2))
            if not ranking.levels or len({ranking.levels[at] for at in places}) == len(places):
                ordered = sorted(places[:-2]) + sorted(places[-2:])
                found.append([number[ranking.items[at]] for at in ordered])
    return found


def _prefers_first(model: Probit | Logit, query: list[int], chance: np.random.Generator) -> bool:
    if isinstance(model, Logit) or len(query) < 4:
        return bool(model.means[query[-2]] > model.means[query[-1]])
    part = Probit(model.means[query], model.covariance[np.ix_(query, query)])
    utilities, weights = draw(part, [range(len(query) - 2)], _DRAWS, chance)
    return bool(weights @ (utilities[:, -2] > utilities[:, -1]) > 0.5)


def compare(
    chosen: dict[str, Estimator], taught: Counts, unseen: Counts, asked: list[list[int]], seed: int
) -> list[dict[str, Any]]:
    """Loss is in nats for each ordered triple, or for each pair if there are only pairs."""
    rivals: dict[str, Callable[[Counts], Probit | Logit]] = dict(chosen)
    rivals |= {PLACKETT_LUCE: plackett_luce, "bradley-terry": bradley_terry}
    orders, counts = (
        (unseen.triples, unseen.of_triples)
        if len(unseen.triples)
        else (unseen.pairs, unseen.of_pairs)
    )
    table = []
    with progress("Comparing", len(rivals)) as advance:
        for name, estimator in rivals.items():
            model, chance = estimator(taught), np.random.default_rng(seed)
            hits = [_prefers_first(model, query, chance) for query in asked]
            loss = -float(counts @ model.log_probabilities(orders) / counts.sum())
            table.append(
                {"method": name, "loss": loss, "accuracy": sum(hits) / len(hits) if hits else None}
            )
            advance(1)
    return table


def intervals(
    estimator: Estimator, orders: Orders, count: int | None, seed: int
) -> dict[str, Floats]:
    """95% percentile intervals, as [low, high]. A person's triples are resampled together."""
    if count is None and len(orders.counts().triples) > _QUICK_ORDERS:
        warn("Intervals would take long with so many orders. --bootstrap 100 asks for them.")
        return {}
    count, chance, people = (
        _RESAMPLES if count is None else count,
        np.random.default_rng(seed),
        orders.respondents,
    )
    models = []
    with progress("Bootstrap", count) as advance:
        for _ in range(count):
            # Smooth weights (the Bayesian bootstrap) never drop a rare item altogether.
            models.append(estimator(orders.counts(people * chance.dirichlet(np.ones(people)))))
            advance(1)
    return {
        f"{name}_interval": np.quantile([getattr(m, name) for m in models], [0.025, 0.975], axis=0)
        for name in ("means", "covariance", "correlation") * bool(models)
    }


def most_correlated(
    model: Probit, items: Sequence[str], spread: Floats | None
) -> list[dict[str, Any]]:
    correlation, pairs = model.correlation, np.transpose(np.triu_indices(len(items), 1))
    return [
        {"items": [items[a], items[b]], "correlation": float(correlation[a, b])}
        | {"interval": None if spread is None else spread[:, a, b].tolist()}
        for a, b in pairs[np.argsort(-correlation[tuple(pairs.T)])[:5]]
    ]
