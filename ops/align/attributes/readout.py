"""A linear classifier in closed form: the baseline probe, and the refit of the attributes' rows."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

_SHARPNESSES = torch.logspace(-1, 1.5, 26).tolist()


def fit_readout(
    features: Tensor, known: Tensor, count: int, *, balance: bool
) -> tuple[Tensor, Tensor]:
    """Ridge regression on standardised features: weights [count, d], and offsets [count].

    They are scaled to the logits that fit the leave-one-out guesses best.
    """
    features, sizes = features.double().cpu(), known.bincount(minlength=count).double()
    weights = (len(known) / (sizes > 0).sum() / sizes)[known] ** balance
    centre, spread = weights @ features / weights.sum(), features.std(0).clamp(min=1e-6)
    x, y = (features - centre) / spread, one_hot(known, count).double()
    shares = weights @ y / weights.sum()
    gram = (x.T * weights) @ x + x.shape[1] * torch.eye(x.shape[1])
    solved = torch.linalg.solve(gram, x.T * weights)
    rows = solved @ (y - shares)
    leverage = ((x * solved.T).sum(1) + weights / weights.sum())[:, None]
    unseen = (x @ rows + shares - leverage * y) / (1 - leverage)
    sharpness = min(
        _SHARPNESSES,
        key=lambda s: float(weights @ cross_entropy(s * unseen, known, reduction="none")),
    )
    rows = rows.T / spread
    return (sharpness * rows).float().contiguous(), (sharpness * (shares - rows @ centre)).float()
