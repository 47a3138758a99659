"""Each unit's closest match among another model's, whatever their order, signs and scales."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

_BALANCING_STEPS = 8
_UNITS_AT_ONCE = 2048


def balanced(units: Tensor) -> Tensor:
    """[units, coordinates] with rows of length 1 and columns of equal length (Sinkhorn).

    Rescaling a unit, or a coordinate against a norm's gain, leaves this form as it is.
    """
    units = normalize(units, dim=1, eps=1e-30)
    squares, columns = units.square(), torch.ones(units.shape[1])
    for _ in range(_BALANCING_STEPS):
        rows = 1 / (squares @ columns).clamp(min=1e-12)
        columns = 1 / (rows @ squares).clamp(min=1e-12)
        columns /= columns.median()
    return normalize(units.mul_(columns.sqrt()), dim=1)


class Twins:
    """A running search. Only the first `seen` coordinates play a part in it."""

    def __init__(self, units: Tensor, seen: int | None = None) -> None:
        self._seen, self._keys = seen, normalize(units[:, :seen], dim=1)
        self.units = torch.zeros_like(units)  # each with the sign that makes it agree
        self.cosines = torch.zeros(len(units))
        self.layers = torch.full((len(units),), -1)

    def offer(self, candidates: Tensor, layer: int) -> None:
        for part in candidates.split(_UNITS_AT_ONCE):
            keys = normalize(part[:, : self._seen], dim=1)
            cosines, at = (self._keys @ keys.T).abs_().max(1)
            better = cosines > self.cosines
            at = at[better]
            signs = (self._keys[better] * keys[at]).sum(1, keepdim=True).sign()
            self.units[better], self.cosines[better] = signs * part[at], cosines[better]
            self.layers[better] = layer
