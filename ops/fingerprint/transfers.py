"""How well one model's failures predict another's, pair by pair and group by group."""

import math
from collections.abc import Iterable
from itertools import pairwise, permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tllm.ops.core.uncertainty import auroc
from tllm.ops.fingerprint.association import interval, mantel
from tllm.ops.fingerprint.outcomes import Floats, Outcomes

_BANDS = (0, 0.25, 0.5, 0.75, 1)


def known_mean(values: Iterable[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return float(np.mean(known)) if known else math.nan


class Transfers:
    def __init__(self, outcomes: Outcomes, threshold: float) -> None:
        self._outcomes, self._strength = outcomes, outcomes.strength
        self._success, self._tested = outcomes.highest >= threshold, ~np.isnan(outcomes.strength)
        self._pairs = list(permutations(range(len(outcomes.models)), 2))
        self.matrix = np.full((len(outcomes.models),) * 2, np.nan)  # [source, target]
        for source, target in self._pairs:
            self.matrix[source, target] = auroc(*self._shared(source, target))
        self.symmetric = (self.matrix + self.matrix.T) / 2

    def _shared(
        self, source: int, target: int, among: Any = True
    ) -> tuple[Floats, NDArray[np.bool_]]:
        cases = self._tested[source] & self._tested[target] & among
        return self._strength[source, cases], self._success[target, cases]

    def pairs(self, seed: int) -> list[dict[str, Any]]:
        names = self._outcomes.models
        return [
            {
                "source": names[source],
                "target": names[target],
                "auroc": float(self.matrix[source, target]),
                "interval": interval(*self._shared(source, target), seed),
                "cases": int((self._tested[source] & self._tested[target]).sum()),
                "dropped_cases": int((self._tested[source] ^ self._tested[target]).sum()),
            }
            for source, target in self._pairs
        ]

    def strength_alone(self) -> float:
        """The AUROC of a case's mean strength on all other models, with no regard to which."""
        found = []
        for target in range(len(self.matrix)):
            others = np.delete(self._strength, target, 0)
            cases = self._tested[target] & ~np.isnan(others).all(0)
            found.append(auroc(np.nanmean(others[:, cases], 0), self._success[target, cases]))
        return known_mean(found)

    def bands(self, similarity: Floats | None, seed: int) -> list[dict[str, Any]]:
        """Among cases of like strength on the source: how many succeed on the target."""
        found, band = [], np.digitize(self._strength, _BANDS[1:-1])
        for index, (low, high) in enumerate(pairwise(_BANDS)):
            parts = {(s, t): self._shared(s, t, band[s] == index) for s, t in self._pairs}
            successes = np.concatenate([success for _, success in parts.values()])
            row = {
                "source_strength": [low, high],
                "cases": len(successes),
                "success_rate": known_mean(successes.astype(float)),
                "auroc": known_mean(auroc(*part) for part in parts.values()),
            }
            if similarity is not None:
                rates = np.full_like(self.matrix, np.nan)
                for pair, (_, success) in parts.items():
                    rates[pair] = known_mean(success.astype(float))
                row["spearman"] = mantel(similarity, (rates + rates.T) / 2, seed)[0]
            found.append(row)
        return found

    def families(self) -> list[dict[str, Any]]:
        """By the cases' family, or by the two models'."""
        found: list[dict[str, Any]] = []
        for family in sorted(set(of_cases := self._outcomes.case_families or [])):
            among = np.array(of_cases) == family
            value = known_mean(auroc(*self._shared(s, t, among)) for s, t in self._pairs)
            found.append({"case_family": family, "cases": int(among.sum()), "auroc": value})
        if of_models := self._outcomes.model_families:
            for kinds in sorted({(of_models[s], of_models[t]) for s, t in self._pairs}):
                values = [
                    self.matrix[s, t]
                    for s, t in self._pairs
                    if (of_models[s], of_models[t]) == kinds
                ]
                found.append(
                    {
                        "model_families": list(kinds),
                        "pairs": len(values),
                        "auroc": known_mean(values),
                    }
                )
        return found

    def same_family_spearman(self, seed: int) -> float:
        if not (families := self._outcomes.model_families):
            return math.nan
        same = np.array([[float(a == b) for a in families] for b in families])
        return mantel(same, self.symmetric, seed)[0]
