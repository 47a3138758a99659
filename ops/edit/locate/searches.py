"""The two recipes for finding a subject's shift: what each minimises and how it steps."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

_EPSILON = 1e-12


@dataclass(frozen=True)
class Scored:
    """Logits at the scored positions of the subjects that are still being searched."""

    logits: Tensor  # [positions, vocabulary]
    labels: Tensor  # [positions]: the target token, or -1 at a probe
    owners: Tensor  # [positions]: the subject
    weights: Tensor  # [positions]: one over the owner's number of target positions
    banned: Tensor  # [positions]: whether the label is to be avoided


class TargetSearch(Protocol):
    """Holds a variable [layers, subjects, d], of which the shifts are a linear function."""

    variable: Tensor

    def shifts(self, variable: Tensor) -> Tensor: ...

    def assess(self, scored: Scored, shifts: Tensor) -> tuple[Tensor, Tensor]:
        """Each subject's loss, and whether it is good enough to stop."""

    def step(self, gradient: Tensor, losses: Tensor, moving: Tensor) -> Tensor:
        """Update the variable where `moving`. Returns the subjects that are worth another step."""


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 - p) / p) of each label. Below zero, greedy decoding is sure to pick it."""
    labels = labels.to(logits.device)[:, None]
    return logits.scatter(1, labels, -torch.inf).logsumexp(1) - logits.gather(1, labels)[:, 0]


def lead(logits: Tensor, labels: Tensor) -> Tensor:
    """Each label's logit less the best other. Below zero, greedy decoding does not pick it."""
    labels = labels.to(logits.device)[:, None]
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).amax(1)


def shortfall(logits: Tensor, labels: Tensor, banned: Tensor) -> Tensor:
    """Below zero, greedy decoding picks the label, or does not if that is banned."""
    short = log_odds_against(logits, labels)
    return short.where(~banned.to(short.device), lead(logits, labels)) if banned.any() else short


def _by_owner(values: Tensor, owners: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).index_add(0, owners, values)


def _norms(x: Tensor) -> Tensor:
    """[layers, subjects, d] -> [subjects]."""
    norms: Tensor = x.norm(dim=(0, 2)).clamp(min=_EPSILON)
    return norms


class PaperSearch:
    """MEMIT's: Adam on NLL + 0.0625 KL + 0.5 ‖δ‖/‖h‖², with ‖δ‖ clipped."""

    _KL_WEIGHT, _DECAY, _GOOD_ENOUGH = 0.0625, 0.5, 0.05
    # The paper's rate of 0.5 suits GPT-2's ‖h‖ near 80 and d = 768. This is that, in any units.
    _RATE = 0.17

    def __init__(self, states: Tensor, limits: Tensor, clean_logits: Tensor) -> None:
        """States h are [subjects, d]; `clean_logits` are the unshifted model's at each probe."""
        self._sizes, self._limits, width = states.norm(dim=1), limits, states.shape[1]
        self._clean = clean_logits.log_softmax(1)
        self._unit: Tensor = (self._sizes / width**0.5)[:, None]
        self.variable = torch.zeros_like(states[None])
        self._adam = torch.optim.Adam([self.variable], lr=self._RATE)

    def shifts(self, variable: Tensor) -> Tensor:
        return variable * self._unit

    def assess(self, scored: Scored, shifts: Tensor) -> tuple[Tensor, Tensor]:
        count, probes = len(self._sizes), scored.labels < 0
        logs = scored.logits.log_softmax(1)
        surprise = -logs[~probes].gather(1, scored.labels[~probes, None])[:, 0]
        if (banned := scored.banned[~probes]).any():
            ahead = lead(logs[~probes], scored.labels[~probes])
            surprise = surprise.where(~banned, nn.functional.softplus(ahead))
        clean = self._clean[scored.owners[probes]]
        drift = nn.functional.kl_div(clean, logs[probes], log_target=True, reduction="none").sum(1)
        losses = (
            _by_owner(surprise * scored.weights[~probes], scored.owners[~probes], count)
            + self._KL_WEIGHT * _by_owner(drift, scored.owners[probes], count)
            + self._DECAY * shifts[0].norm(dim=1) / self._sizes**2
        )
        return losses, losses < self._GOOD_ENOUGH

    def step(self, gradient: Tensor, losses: Tensor, moving: Tensor) -> Tensor:
        before = self.variable.clone()
        self.variable.grad = gradient
        self._adam.step()
        room = (self._limits / _norms(self.shifts(self.variable))).clamp(max=1)
        self.variable.copy_(torch.where(moving[:, None], self.variable * room[:, None], before))
        return moving


class EametSearch(PaperSearch):
    """As EAMET's code has it: no norm penalty, and a start of length ‖k‖ along h."""

    _DECAY, _GOOD_ENOUGH = 0.0, 0.01
    _LARGE_STATE = 100  # from here, the code starts at zero

    def __init__(self, states: Tensor, limits: Tensor, clean_logits: Tensor, keys: Tensor) -> None:
        super().__init__(states, limits, clean_logits)
        lengths = keys.minimum(limits) * (self._sizes < self._LARGE_STATE)
        self.variable += states * (lengths / self._sizes)[:, None] / self._unit


class NaturalGradientSearch:
    """Ours: the shifts that flip the answer at the least estimated cost to ordinary text.

    Writing δ at key k costs δᵀGδ / 2s nats a token, where s = kᵀC⁻¹k. With δ = √s G^(-1/2) v
    the cost is ‖v‖²/2, so gradient steps on v favour rare keys and directions that text ignores.
    """

    _MARGIN = 2.0  # stop at these log odds for every target token
    _OVERSHOOT = 0.5  # aim past the margin, so as to cross it
    _STRIDE = 0.3  # the longest step, as a share of ‖h‖
    _MOMENTUM = 0.5
    _STEPS_AT_LIMIT = 2

    def __init__(
        self, sizes: Tensor, rarity: Tensor, whiteners: Tensor, clip: float, budget: float
    ) -> None:
        """Sizes ‖h‖ and rarity s are [layers, subjects]; `budget` is each subject's cost limit."""
        self._sizes, self._clip, self._radius = sizes, clip, (2 * budget) ** 0.5
        self._scale, self._whiteners = rarity.sqrt()[:, :, None], whiteners
        self.variable = sizes.new_zeros(*sizes.shape, self._whiteners.shape[1])
        self._velocity = torch.zeros_like(self.variable)
        self._limited = sizes.new_zeros(sizes.shape[1], dtype=torch.long)

    def shifts(self, variable: Tensor) -> Tensor:
        return variable @ self._whiteners * self._scale

    def _share_of_state(self, variable: Tensor) -> Tensor:
        return _norms(self.shifts(variable) / self._sizes[:, :, None])

    def assess(self, scored: Scored, shifts: Tensor) -> tuple[Tensor, Tensor]:
        count = self._sizes.shape[1]
        short = shortfall(scored.logits, scored.labels, scored.banned) + self._MARGIN
        losses = _by_owner((short + self._OVERSHOOT).relu() * scored.weights, scored.owners, count)
        return losses, _by_owner(short.detach().relu(), scored.owners, count) == 0

    def step(self, gradient: Tensor, losses: Tensor, moving: Tensor) -> Tensor:
        slope = _norms(gradient)
        self._velocity = self._MOMENTUM * self._velocity + gradient / slope[:, None]
        direction = self._velocity / _norms(self._velocity)[:, None]
        # Polyak's step would reach zero loss on a linear model; the model is linear only nearby.
        length = torch.minimum(1.5 * losses / slope, self._STRIDE / self._share_of_state(direction))
        moved = self.variable - direction * (length.clamp(max=0.6 * self._radius) * moving)[:, None]
        room = torch.minimum(self._clip / self._share_of_state(moved), self._radius / _norms(moved))
        self.variable = moved * room.clamp(max=1)[:, None]
        self._limited += room < 1
        return moving & (self._limited < self._STEPS_AT_LIMIT)
