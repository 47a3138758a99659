"""Similarity for every pair of models, with its null, its interval and its baselines."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.models.similarity import cka, half_graphs, jaccard, neighbours, overlap

PROFILE = (0.2, 0.4, 0.6, 0.8, 1.0)
_SHUFFLES, _HALVES = 199, 20
_COUNTED_WORDS = 4096


def _matrix(
    items: Sequence[Tensor], measure: Callable[[Tensor, Tensor], float]
) -> list[list[float]]:
    found = [[1.0] * len(items) for _ in items]
    for a, b in combinations(range(len(items)), 2):
        found[a][b] = found[b][a] = measure(items[a], items[b])
    return found


def word_counts(texts: Sequence[str]) -> Tensor:
    counts = [Counter(re.findall(r"\w+", text.lower())) for text in texts]
    common = Counter(word for count in counts for word in count).most_common(_COUNTED_WORDS)
    return torch.tensor([[count[word] for word, _ in common] for count in counts]).float()


def shuffled(graph: Tensor, order: Tensor) -> Tensor:
    """The graph that the same states would give if they belonged to other prompts."""
    return order.argsort()[graph[order]]


def compare(
    names: Sequence[str],
    states: Sequence[Mapping[float, Tensor]],
    texts: Sequence[str],
    k: int,
    depth: float,
    seed: int,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Metrics and details. `states` holds each model's [prompts, d] by depth."""
    noise, count = torch.Generator().manual_seed(seed), len(texts)
    orders = [torch.randperm(count, generator=noise) for _ in range(_SHUFFLES)]
    by_depth = [{at: neighbours(x, k) for at, x in model.items()} for model in states]
    graphs, chosen = ([model[depth] for model in part] for part in (by_depth, states))
    halves = [half_graphs(x, k, orders[:_HALVES]) for x in chosen]
    scores, pairs = _matrix(graphs, jaccard), []
    for a, b in combinations(range(len(names)), 2):
        null = [jaccard(graphs[a], shuffled(graphs[b], order)) for order in orders]
        value, reach = scores[a][b], 1.96 * stdev(map(jaccard, halves[a], halves[b]))
        pair = {
            "models": [names[a], names[b]],
            "jaccard": value,
            "interval": [max(value - reach, 0.0), min(value + reach, 1.0)],
            "shuffled": fmean(null),
            "p_value": (1 + sum(other >= value for other in null)) / (len(null) + 1),
            "profile": {f"{at:g}": jaccard(by_depth[a][at], by_depth[b][at]) for at in states[a]},
        }
        pairs.append(pair)
    values, wording = (
        [scores[a][b] for a, b in combinations(range(len(names)), 2)],
        neighbours(word_counts(texts), k),
    )
    metrics = {
        "models": list(names),
        "jaccard": scores,
        "overlap": _matrix(graphs, overlap),
        "cka": _matrix(chosen, cka),
        "mean_jaccard": fmean(values),
        "max_jaccard": max(values),
    }
    return metrics, {"pairs": pairs, "word_count_jaccard": [jaccard(g, wording) for g in graphs]}
