"""A linear classifier in closed form: the baseline probe, and the refit of the attributes' rows."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

_SHARPNESSES = torch.logspace(-1, 1.5, 26).tolist()
_THRESHOLDS = torch.linspace(0.2, 0.6, 9).tolist()


@dataclass(frozen=True)
class Guesses:
    """Both are [rows, attributes]."""

    chosen: Tensor
    chances: Tensor


def decide(logits: Tensor, per_row: tuple[int, int]) -> Guesses:
    """The attributes that are likelier than not, but as many as a training row has."""
    (fewest, most), places = per_row, logits.argsort(dim=1, descending=True, stable=True).argsort(1)
    chosen = (places < fewest) | ((places < most) & (logits > 0))
    return Guesses(chosen, logits.sigmoid() if most > 1 else logits.softmax(1))


def fit_readout(features: Tensor, truths: Tensor, *, balance: bool) -> tuple[Tensor, Tensor]:
    """Ridge regression on standardised features: weights [attributes, d], and offsets.

    They are scaled to the logits that fit the leave-one-out guesses best: a softmax's if each row
    of `truths` has one attribute, and otherwise a sigmoid's.
    """
    features, y = features.double().cpu(), truths.double()
    sizes, several = y.sum(0), bool(y.sum(1).max() > 1)
    rarity = y.sum() / (sizes > 0).sum() / sizes.clamp(min=1)
    weights = (y @ rarity / y.sum(1)) ** balance
    centre, spread = weights @ features / weights.sum(), features.std(0).clamp(min=1e-6)
    x = (features - centre) / spread
    shares = weights @ y / weights.sum()
    gram = (x.T * weights) @ x + x.shape[1] * torch.eye(x.shape[1])
    solved = torch.linalg.solve(gram, x.T * weights)
    rows = solved @ (y - shares)
    leverage = ((x * solved.T).sum(1) + weights / weights.sum())[:, None]
    unseen = (x @ rows + shares - leverage * y) / (1 - leverage)

    def loss(choice: tuple[float, float]) -> float:
        logits = choice[0] * (unseen - choice[1])
        if several:
            return float(binary_cross_entropy_with_logits(logits, y, weights[:, None]))
        return float(weights @ cross_entropy(logits, y, reduction="none"))

    sharpness, threshold = min(product(_SHARPNESSES, _THRESHOLDS if several else [0.0]), key=loss)
    rows = rows.T / spread
    offsets = shares - rows @ centre - threshold
    return (sharpness * rows).float().contiguous(), (sharpness * offsets).float()
