"""The game's payoffs. A profile lists each platform's model, by number."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Profiles = NDArray[np.signedinteger[Any]]  # [profiles, platforms]
Profile = tuple[int, ...]


@dataclass(frozen=True)
class Game:
    models: list[str]
    types: list[str]
    scores: Floats  # [models, types]
    weights: Floats  # [types]
    platforms: int
    temperature: float = 0.0  # 0 is hard choice

    @property
    def averages(self) -> Floats:
        return self.scores @ self.weights

    @property
    def tolerance(self) -> float:
        """Payoffs closer than this are tied."""
        return 1e-12 * float(self.scores.max())

    def among(self, rows: list[int]) -> "Game":
        return replace(self, models=[self.models[row] for row in rows], scores=self.scores[rows])

    def shares(self, profiles: Profiles) -> Floats:
        """The part of each type that goes to each platform: [profiles, platforms, types]."""
        behind = self.scores[profiles] - self.scores[profiles].max(1, keepdims=True)
        pull = np.exp(behind / self.temperature) if self.temperature else behind == 0
        shares: Floats = pull / pull.sum(1, keepdims=True)
        return shares

    def payoffs(self, profiles: Profiles) -> Floats:
        """[profiles, platforms]. Their sum is the users' welfare."""
        return (self.shares(profiles) * self.scores[profiles]) @ self.weights

    def replies(self, rivals: Profiles) -> tuple[Floats, Floats]:
        """One more platform's payoff, and then the welfare, with each model: [profiles, models]."""
        payoff, welfare = np.zeros((2, len(rivals), len(self.models)))
        if not rivals.shape[1]:
            return payoff + self.averages, welfare + self.averages
        for weight, own in zip(self.weights, self.scores.T, strict=True):
            theirs = own[rivals]
            top = theirs.max(1, keepdims=True)
            if self.temperature:
                pulls = np.exp((theirs - top) / self.temperature)
                served = (pulls * theirs).sum(1, keepdims=True) / pulls.sum(1, keepdims=True)
                lead = np.exp(np.minimum((top - own) / self.temperature, 700))
                share = 1 / (1 + pulls.sum(1, keepdims=True) * lead)
            else:
                tied = 1 / (1 + (theirs == top).sum(1, keepdims=True))
                served, share = top, np.where(own == top, tied, own > top)
            payoff += share * (weight * own)
            welfare += weight * (served + share * (own - served))
        return payoff, welfare
