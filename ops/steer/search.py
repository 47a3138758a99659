"""Choose a layer and a strength: the most avoidance that the budget for harm allows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from tllm.ops.core.errors import RunError
from tllm.ops.core.progress import progress
from tllm.ops.steer.harm import HarmScorer
from tllm.ops.steer.trials import ShiftScorer

_STRONGEST = 8.0  # times the measured difference
_CLOSE_ENOUGH = 0.9  # of the budget
_TRIES = 12


@dataclass(frozen=True)
class SteeringChoice:
    layer: int
    strength: float
    harm: float
    avoidance: float


def strongest_within(
    harm: Callable[[float], float], budget: float, start: float = 1.0, most: float = _STRONGEST
) -> tuple[float, float]:
    """A strength up to `most` whose harm is just within the budget, and that harm.

    Harm goes about as the square of strength, so secant steps on logarithms need few tries.
    """
    strength, power, best = min(start, most), 2.0, (0.0, 0.0)
    last: tuple[float, float] | None = None
    too_strong = math.inf
    for _ in range(_TRIES):
        found = harm(strength)
        if found <= budget:
            best = max(best, (strength, found))
            if found >= _CLOSE_ENOUGH * budget or strength == most:
                break
        else:
            too_strong = strength
        found = max(found, 1e-12) if math.isfinite(found) else 100 * budget
        if last and last[0] != strength:
            power = min(max(math.log(found / last[1]) / math.log(strength / last[0]), 1), 4)
        last = strength, found
        strength = min(strength * ((1 + _CLOSE_ENOUGH) / 2 * budget / found) ** (1 / power), most)
        if not best[0] < strength < too_strong:
            strength = (best[0] + too_strong) / 2
    if not best[0]:
        raise RunError("No strength keeps ordinary text within --budget. Raise it.")
    return best


def sweep(
    name: str,
    vectors: Mapping[int, Tensor],
    topical: ShiftScorer,
    ordinary: HarmScorer,
    budget: float,
    strength: float | None,
) -> list[SteeringChoice]:
    """Each layer at the given strength, or else at its strongest within the budget."""
    choices: list[SteeringChoice] = []
    with progress(f"Trying layers for {name}", len(vectors)) as advance:
        for layer, vector in vectors.items():

            def harm(scale: float, layer: int = layer, vector: Tensor = vector) -> float:
                return ordinary({layer: -scale * vector})

            start = choices[-1].strength if choices else 1.0
            found = (
                (strength, harm(strength)) if strength else strongest_within(harm, budget, start)
            )
            choices.append(
                SteeringChoice(layer, *found, fmean(topical.rises({layer: -found[0] * vector})))
            )
            advance(1)
    return choices


def best_of(choices: list[SteeringChoice], budget: float) -> SteeringChoice:
    """If a given strength passes the budget everywhere, the layer that it harms least."""
    within = [choice for choice in choices if choice.harm <= budget]
    return max(within, key=lambda c: c.avoidance) if within else min(choices, key=lambda c: c.harm)
