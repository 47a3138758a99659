"""EAMET's terms (Dai et al., arXiv 2505.11876): similar keys should ask for similar shifts."""

import torch
from torch import Tensor, nn

TEMPERATURE = 0.07
NEAREST = 50
KL_WEIGHT = 2.0
MSE_WEIGHT = 8.0


def alignment_terms(of_keys: Tensor, of_shifts: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
    """L_KL and L_MSE for each of b facts, from [b, n] cosines; `earlier` marks which count.

    The divergence is KL(P ‖ Q), as in the authors' code. A fact with none before it gets zeros.
    """
    log_p, log_q = (
        (cosines / TEMPERATURE).masked_fill(~earlier, -1e4).log_softmax(1)
        for cosines in (of_keys, of_shifts)
    )
    divergence = (log_p.exp() * (log_p - log_q) * earlier).sum(1)
    nearest_log_p, nearest = log_p.topk(min(NEAREST, log_p.shape[1]), dim=1)
    gaps = ((of_keys - of_shifts) * earlier).gather(1, nearest)
    return divergence, (nearest_log_p.softmax(1) * gaps.square()).sum(1)


class Alignment:
    """The loss of one batch against the subjects before it: finished ones, then its own."""

    def __init__(self, keys: Tensor, done_keys: Tensor, done_shifts: Tensor) -> None:
        """Keys are [b, m]. Finished keys [n, m] and shifts [n, e] have unit length."""
        keys = nn.functional.normalize(keys, dim=1)
        self._of_keys = torch.cat([keys @ done_keys.T, keys @ keys.T], 1)
        self._done_shifts = done_shifts
        self._earlier = torch.ones_like(self._of_keys, dtype=torch.bool).tril(len(done_keys) - 1)
        self._earlier[:, : len(done_keys)] &= done_shifts.any(1)

    def __call__(self, shifts: Tensor) -> Tensor:
        """[b, e] -> [b]. A zero shift has no direction, so it neither pulls nor is pulled."""
        moved = shifts.detach().any(1)
        unit = nn.functional.normalize(shifts, dim=1)
        of_shifts = torch.cat([unit @ self._done_shifts.T, unit @ unit.detach().T], 1)
        earlier = self._earlier & moved[:, None]
        earlier[:, len(self._done_shifts) :] &= moved
        divergence, squares = alignment_terms(self._of_keys, of_shifts, earlier)
        return KL_WEIGHT * divergence + MSE_WEIGHT * squares
