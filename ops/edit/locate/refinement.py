"""Last-layer refinement (ours): a small change to the last MLP that completes the shifts.

It raises each target to a margin, holds the answers about other subjects where the unedited model
had them, and pays the estimated cost to ordinary text. In most models only a norm and the head
follow that matrix, so its inputs are computed once and the search never runs a block. In the
others, each round starts from what the model really gives with the change so far.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import float64_device
from tllm.ops.core.models.matmul import add_gram, linear
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.progress import Advance, progress, warn
from tllm.ops.edit.facts.prompts import PromptVariant
from tllm.ops.edit.locate.head import WHOLE_VOCABULARY_ROWS, Head, HeadFeatures, TextLoss, chunks
from tllm.ops.edit.locate.searches import lead, shortfall
from tllm.ops.edit.placement import room_for
from tllm.ops.edit.settings import last_layer
from tllm.ops.edit.statistics import Statistics, blocks, factor, times_inverse

_MARGIN = 1.0  # log odds
_OWN_KEYS_SHARE = 0.1  # of the covariance; keeps directions that the facts share well scaled
_RIVALS = 5  # a row's likeliest tokens; the search scores only these and the targets
_ROUNDS = (2, 5)  # at least and at most; the rivals are chosen afresh for each
_INEXACT_ROUNDS = 10  # at most, where each round must also make up for the last one's error
_EVALUATIONS = 14  # of L-BFGS in a round
_RAISE = 5.0
_TOLERATED = 0.005  # the share of misses that does not justify another round
_CHUNK = 1024
_UNDERESTIMATE = 10  # text is read only if this many times the estimated cost is too much
_HALVINGS = 5
_HISTORY = 8  # steps that L-BFGS remembers


@dataclass(frozen=True)
class Decoys:
    """Texts that should go on as they did, and the unedited model's state at their ends."""

    prompts: list[list[int]]
    before: HeadFeatures
    weight: float  # of each one's divergence


@dataclass(frozen=True)
class Demand:
    """A wording that should give its target."""

    variant: PromptVariant
    price: float  # the drift worth paying for each nat of odds
    insisted: bool  # whether the price rises for as long as it misses
    held: bool = False  # it is right already, and needs no more of a margin


@dataclass(frozen=True)
class DriftAllowance:
    """The most that refinement may add to the loss on this text, in nats a token."""

    text: Sequence[Tokens]
    nats: float


def refinement_update(
    model: Model,
    demands: Sequence[Demand],
    decoys: Decoys,
    statistics: Statistics,
    allowance: DriftAllowance,
    layer: int,
) -> Tensor:
    """Δ [d, m] for the layer. Below the last it is a draft, which ignores the blocks above."""
    head, last = Head(model, layer), layer == last_layer(model.architecture)
    variants = [demand.variant for demand in demands]
    counts = [len(variant.target) for variant in variants]
    sequences = [variant.tokens for variant in variants] + decoys.prompts
    counts, task = counts + [1] * len(decoys.prompts), "Refining the last layer: reading"
    features = head.features(sequences, counts, task)
    labels = torch.tensor([token for variant in variants for token in variant.target])
    lower = _whiten(features.keys, len(labels), statistics.covariance[layer], head.matrix.device)
    keys, basis = _in_own_span(features.keys)
    whitener = statistics.whitener[layer]
    device = room_for(
        head.matrix.device, (_HISTORY + 6) * len(whitener) * keys.shape[1] + keys.numel()
    )
    features, whitener = replace(features, keys=keys.to(device)), whitener.to(device)
    del keys
    by_row = [demand for demand in demands for _ in demand.variant.target]
    weights = torch.tensor([demand.price for demand in by_row], device=model.device)
    insisted = torch.tensor([demand.insisted for demand in by_row], device=model.device)
    banned = torch.tensor([demand.variant.banned for demand in by_row], device=model.device)
    held = torch.tensor([demand.held for demand in by_row], device=model.device)
    text_loss = TextLoss(head, allowance.text)

    def update_of(variable: Tensor) -> Tensor:
        update = whitener @ variable
        update = update if basis is None else update.to(basis) @ basis.T
        return times_inverse(update, lower, upper=False)

    def features_at(variable: Tensor) -> HeadFeatures:
        if head.exact or not variable.any():
            return features
        with head.matrix.changed_by(update_of(variable)):
            now = head.features(sequences, counts, task, keyed=False)
        shifts = linear(features.keys, whitener @ variable).to(now.values)
        return replace(now, keys=features.keys, values=now.values - shifts)

    def affordable(variable: Tensor) -> bool:
        if _UNDERESTIMATE * variable.square().sum() / 2 <= allowance.nats:
            return True
        return text_loss.rise(update_of(variable)) <= allowance.nats

    wanted = _Wanted(labels.to(model.device), banned, held)
    problem = _Problem(head, features, wanted, weights, decoys, whitener)
    variable, cut_short = problem.solve(insisted & last, affordable, features_at)
    if cut_short and last:
        warn(
            "Last-layer refinement stopped where it raised perplexity by "
            f"{math.expm1(allowance.nats):.1%}. "
            "A higher --max-perplexity-ratio lets more facts take hold, at the model's expense."
        )
    return update_of(variable)


def _whiten(keys: Tensor, own: int, covariance: Tensor, device: torch.device) -> Tensor:
    """Turn each key k into L⁻¹k, in place, and return L. The first `own` keys count in LLᵀ."""
    covariance = covariance.to(room_for(device, 2 * covariance.numel()), copy=True)
    for rows in keys[:own].split(_CHUNK):
        parts = (rows * (_OWN_KEYS_SHARE / own) ** 0.5).split(covariance.shape[-1], 1)
        for block, part in zip(blocks(covariance), parts, strict=True):
            add_gram(block, part)
    lower = factor(covariance, device)
    for rows in keys.split(_CHUNK):
        rows.copy_(times_inverse(rows, lower.mT, upper=True))
    return lower


def _in_own_span(keys: Tensor) -> tuple[Tensor, Tensor | None]:
    """Few wide keys as coordinates in an orthonormal basis [m, rows]; others as they are.

    The search never leaves the keys' span, so it takes the same steps with far fewer numbers.
    """
    if 2 * len(keys) > keys.shape[1]:
        return keys, None
    # A device with no float64 has no QR either.
    place = room_for(float64_device(keys.device), keys.numel())
    basis, coordinates = torch.linalg.qr(keys.T.to(place))
    return coordinates.T.contiguous(), basis


def _furthest(start: Tensor, end: Tensor, affordable: Callable[[Tensor], bool]) -> Tensor:
    """The last affordable point on the way from `start`, which is, to `end`, which is not."""
    for _ in range(_HALVINGS):
        middle = start.lerp(end, 0.5)
        start, end = (middle, end) if affordable(middle) else (start, middle)
    return start


@dataclass(frozen=True)
class _Wanted:
    """For each row of the demands."""

    labels: Tensor
    banned: Tensor
    held: Tensor


class _Problem:
    """Minimise ‖A‖²/2 + hinge on the targets + KL on the decoys, where Δ = G^(-1/2) A L⁻¹."""

    def __init__(
        self,
        head: Head,
        features: HeadFeatures,
        wanted: _Wanted,
        weights: Tensor,
        decoys: Decoys,
        whitener: Tensor,
    ) -> None:
        self._head, self._features, labels = head, features, wanted.labels
        self._banned, self._held = wanted.banned, wanted.held
        self._before, self._decoy_weight = decoys.before, decoys.weight
        self._labels, self._weights, self._whitener = labels, weights, whitener
        self._variable = whitener.new_zeros(len(whitener), features.keys.shape[1])
        self._fact_rows = chunks(0, len(labels), _CHUNK)
        self._decoy_rows = chunks(len(labels), len(features.keys), _CHUNK)

    def solve(
        self,
        insisted: Tensor,
        affordable: Callable[[Tensor], bool],
        features_at: Callable[[Tensor], HeadFeatures],
    ) -> tuple[Tensor, bool]:
        """Search in rounds. After each, `insisted` rows that still miss have their price raised.

        Returns A, and whether the search stopped because it was no longer affordable.
        """
        # Small problems are cheap, and long targets in them need the extra steps.
        evaluations = _EVALUATIONS * min(3, max(1, 4000 // len(self._features.keys)))
        tokens = torch.cat([self._labels, self._likeliest(self._before, None).flatten()])
        rounds = _ROUNDS[1] if self._head.exact else _INEXACT_ROUNDS
        with progress("Refining the last layer: fitting", rounds * evaluations) as advance:
            for done in range(rounds):
                self._features = features_at(self._variable)
                likeliest = self._likeliest(self._features, self._whitener @ self._variable)
                missed = insisted & (
                    (likeliest[: len(insisted), 0] == self._labels) == self._banned
                )
                tolerated = _TOLERATED * (insisted & ~self._held).sum()
                if done >= _ROUNDS[0] and missed.sum() <= tolerated:
                    break
                if done:
                    self._weights = torch.where(missed, _RAISE * self._weights, self._weights)
                tokens = torch.cat([tokens, likeliest.flatten()]).unique()
                previous = self._variable.clone()
                self._descend(tokens, evaluations, advance)
                if not affordable(self._variable):
                    return _furthest(previous, self._variable, affordable), True
        return self._variable, False

    @torch.no_grad()
    def _likeliest(self, at: HeadFeatures, update: Tensor | None) -> Tensor:
        found = []
        for rows in chunks(0, len(at.rest), WHOLE_VOCABULARY_ROWS):
            found.append(self._head.all_logits(at, rows, update).topk(_RIVALS).indices)
        return torch.cat(found)

    def _descend(self, tokens: Tensor, evaluations: int, advance: Advance) -> None:
        labels, count = torch.searchsorted(tokens, self._labels), len(self._before.rest)
        with torch.no_grad():
            wanted = [
                self._head.logits(self._before, rows, None, tokens).log_softmax(1)
                for rows in chunks(0, count, _CHUNK)
            ]

        def loss_of(index: int, rows: slice, logits: Tensor) -> Tensor:
            if index < len(self._fact_rows):
                short = shortfall(logits, labels[rows], self._banned[rows]) + _MARGIN
                if (held := self._held[rows]).any():
                    short = short.where(~held.to(short.device), -lead(logits, labels[rows]))
                return nn.functional.softplus(short, beta=2) @ self._weights[rows]
            now, then = logits.log_softmax(1), wanted[index - len(self._fact_rows)]
            divergence = nn.functional.kl_div(now, then, log_target=True, reduction="sum")
            return divergence * self._decoy_weight

        def objective() -> float:
            update = linear(self._whitener, self._variable.T)
            losses, slope = [self._variable.square().sum() / 2], torch.zeros_like(update)
            for index, rows in enumerate(self._fact_rows + self._decoy_rows):
                keys = self._features.keys[rows]
                shift = linear(keys, update).requires_grad_()
                loss = loss_of(index, rows, self._head.logits(self._features, rows, shift, tokens))
                slope += linear(torch.autograd.grad(loss, shift)[0].T.contiguous(), keys.T)
                losses.append(loss.detach().to(slope.device))
            self._variable.grad = self._variable + linear(self._whitener, slope.T)
            advance(1)
            return sum(torch.stack(losses).tolist())

        torch.optim.LBFGS(
            [self._variable],
            max_iter=evaluations,
            max_eval=evaluations,
            history_size=_HISTORY,
            tolerance_grad=0,
            tolerance_change=1e-12,
            line_search_fn="strong_wolfe",
        ).step(objective)
