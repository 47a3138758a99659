"""The `fingerprint transfer` operation: which models to test again when one fails."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.operation import operation, planned
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import log, warn
from tllm.ops.core.results import Result
from tllm.ops.core.settings import DataFile, Flag, Place
from tllm.ops.core.storage.text_files import source_name
from tllm.ops.fingerprint.outcomes import Floats, find_name, read_outcomes, read_similarity

_NUMBERS = ("mean_transfer", "strength_alone", "spearman", "p_value")
_METRICS = ("models", "transfer", *_NUMBERS, "retest_order")


def _plain(value: Any) -> Any:
    """What was not measured is None."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _orders(names: Sequence[str], *matrices: Floats) -> dict[str, list[str]]:
    """Later matrices break ties, and what is unknown comes first."""
    keys = [np.nan_to_num(-matrix, nan=-math.inf) for matrix in reversed(matrices)]
    return {
        name: [names[other] for other in np.lexsort([key[at] for key in keys]) if other != at]
        for at, name in enumerate(names)
    }


def _measured(
    source: Place, known: tuple[list[str], Floats] | None, threshold: float, seed: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    from tllm.ops.fingerprint.association import mantel  # scipy is slow to import
    from tllm.ops.fingerprint.transfers import Transfers, known_mean

    outcomes, name = read_outcomes(source), source_name(source)
    names, found, alike = outcomes.models, Transfers(outcomes, threshold), None
    if not ((~np.isnan(outcomes.strength)).sum(0) > 1).any():
        raise InputError(f"{name}: no case_id was tested on two models, so nothing can transfer.")
    if np.isnan(found.matrix).all():
        raise InputError(
            f"{name}: each model's shared cases are all of one class at --threshold {threshold:g}. "
            "Transfer needs both successes and failures."
        )
    for target in np.flatnonzero(np.isnan(found.matrix).all(0)):
        warn(f"{names[target]}'s shared cases are of one class, so transfer to it is undefined.")
    if dropped := int(np.isnan(outcomes.strength).any(0).sum()):
        warn(f"{dropped} case(s) were not tested on every model. Each pair uses those it shares.")
    metrics = {
        "models": names,
        "transfer": found.matrix.tolist(),
        "mean_transfer": known_mean(found.matrix.flat),
        "strength_alone": found.strength_alone(),
        "retest_order": _orders(names, found.matrix),
    }
    if known:
        rows = [find_name(model, known[0], "--similarity") for model in names]
        alike = known[1][np.ix_(rows, rows)]
        metrics["spearman"], metrics["p_value"] = mantel(alike, found.symmetric, seed)
        metrics["retest_order"] = _orders(names, found.matrix, alike)
        if math.isnan(metrics["p_value"]):
            warn("The Mantel test needs five models with transfer in both directions.")
    return metrics, {
        "ordered_by": "transfer",
        "symmetric": found.symmetric.tolist(),
        "pairs": found.pairs(seed),
        "strength_bands": found.bands(alike, seed),
        "families": found.families(),
        "same_family_spearman": found.same_family_spearman(seed),
    }


@operation("fingerprint transfer", _NUMBERS)
def transfer(
    outcomes: DataFile | None = None,
    *,
    similarity: Annotated[DataFile | None, Flag("FILE")] = None,
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.5,
    options: RunOptions = RunOptions(),
) -> Result:
    """Join red-team scores to a saved `similarity` result. Either alone gives a retest order.

    Args:
        outcomes: Rows with model, case_id and score; perhaps sample, family.
        similarity: The result of `fingerprint similarity`, or -.
        threshold: The score at which a case has succeeded.
    """
    known = None if similarity is None else read_similarity(similarity)
    if outcomes is not None:
        metrics, details = _measured(outcomes, known, threshold, options.seed)
    elif known:
        metrics = {"models": known[0], "retest_order": _orders(*known)}
        details = {"ordered_by": "similarity"}
    else:
        raise InputError("Give --outcomes, --similarity, or both.")
    if options.dry_run:
        return planned(*_METRICS)
    log.info("A model that comes last in an order is not thereby safe.")
    metrics = _plain(dict.fromkeys(_METRICS) | metrics)
    return Result(None, metrics, _plain(details))
