"""Last-layer refinement (ours): a small change to the last MLP that completes the shifts.

Nothing but a norm and the head follows that matrix, so its inputs are computed once and the
search never runs a block. It raises each target to a margin, holds the answers about other
subjects where the unedited model had them, and pays the estimated cost to ordinary text.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tllm.ops.core.models.matmul import add_gram, linear
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.progress import Advance, progress, warn
from tllm.ops.edit.facts.prompts import PromptVariant
from tllm.ops.edit.locate.head import WHOLE_VOCABULARY_ROWS, Head, HeadFeatures, TextLoss, chunks
from tllm.ops.edit.locate.searches import log_odds_against
from tllm.ops.edit.statistics import Statistics

_MARGIN = 1.0  # log odds
_OWN_KEYS_SHARE = 0.1  # of the covariance; keeps directions that the facts share well scaled
_RIVALS = 5  # a row's likeliest tokens; the search scores only these and the targets
_ROUNDS = (2, 5)  # at least and at most; the rivals are chosen afresh for each
_EVALUATIONS = 14  # of L-BFGS in a round
_RAISE = 5.0
_TOLERATED = 0.005  # the share of misses that does not justify another round
_CHUNK = 1024
_UNDERESTIMATE = 10  # text is read only if this many times the estimated cost is too much
_HALVINGS = 5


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
    head, last = Head(model, layer), layer == model.architecture.depth - 1
    variants = [demand.variant for demand in demands]
    counts = [len(variant.target) for variant in variants]
    sequences = [variant.tokens for variant in variants] + decoys.prompts
    features = head.features(
        sequences, counts + [1] * len(decoys.prompts), "Refining the last layer: reading"
    )
    labels = torch.tensor([token for variant in variants for token in variant.target])
    covariance = statistics.covariance[layer].clone()
    for keys in features.keys[: len(labels)].split(_CHUNK):
        add_gram(covariance, keys * (_OWN_KEYS_SHARE / len(labels)) ** 0.5)
    factor = torch.linalg.cholesky(covariance.double()).float()
    for keys in features.keys.split(_CHUNK):
        keys.copy_(torch.linalg.solve_triangular(factor.T, keys, upper=True, left=False))
    by_row = [demand for demand in demands for _ in demand.variant.target]
    weights = torch.tensor([demand.price for demand in by_row])
    insisted = torch.tensor([demand.insisted for demand in by_row])
    whitener = statistics.whitener[layer]
    text_loss = TextLoss(head, allowance.text)

    def update_of(variable: Tensor) -> Tensor:
        update: Tensor = torch.linalg.solve_triangular(
            factor, whitener @ variable, upper=False, left=False
        )
        return update

    def affordable(variable: Tensor) -> bool:
        if _UNDERESTIMATE * variable.square().sum() / 2 <= allowance.nats:
            return True
        return text_loss.rise(update_of(variable)) <= allowance.nats

    problem = _Problem(head, features, labels, weights, decoys, whitener)
    variable, cut_short = problem.solve(insisted & last, affordable)
    if cut_short and last:
        warn(
            "Last-layer refinement stopped where it raised perplexity by "
            f"{math.expm1(allowance.nats):.1%}. "
            "A higher --max-perplexity-ratio lets more facts take hold, at the model's expense."
        )
    return update_of(variable)


def _furthest(start: Tensor, end: Tensor, affordable: Callable[[Tensor], bool]) -> Tensor:
    """The last affordable point on the way from `start`, which is, to `end`, which is not."""
    for _ in range(_HALVINGS):
        middle = start.lerp(end, 0.5)
        start, end = (middle, end) if affordable(middle) else (start, middle)
    return start


class _Problem:
    """Minimise ‖A‖²/2 + hinge on the targets + KL on the decoys, where Δ = G^(-1/2) A L⁻¹."""

    def __init__(
        self,
        head: Head,
        features: HeadFeatures,
        labels: Tensor,
        weights: Tensor,
        decoys: Decoys,
        whitener: Tensor,
    ) -> None:
        self._head, self._features = head, features
        self._before, self._decoy_weight = decoys.before, decoys.weight
        self._labels, self._weights, self._whitener = labels, weights, whitener
        self._variable = torch.zeros(len(whitener), features.keys.shape[1])
        self._fact_rows = chunks(0, len(labels), _CHUNK)
        self._decoy_rows = chunks(len(labels), len(features.keys), _CHUNK)

    def solve(self, insisted: Tensor, affordable: Callable[[Tensor], bool]) -> tuple[Tensor, bool]:
        """Search in rounds. After each, `insisted` rows that still miss have their price raised.

        Returns A, and whether the search stopped because it was no longer affordable.
        """
        # Small problems are cheap, and long targets in them need the extra steps.
        evaluations = _EVALUATIONS * min(3, max(1, 4000 // len(self._features.keys)))
        tokens = torch.cat([self._labels, self._likeliest(self._before, None).flatten()])
        with progress("Refining the last layer: fitting", _ROUNDS[1] * evaluations) as advance:
            for done in range(_ROUNDS[1]):
                likeliest = self._likeliest(self._features, self._whitener @ self._variable)
                missed = insisted & (likeliest[: len(insisted), 0] != self._labels)
                if done >= _ROUNDS[0] and missed.sum() <= _TOLERATED * insisted.sum():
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
            found.append(self._head.all_logits(at, rows, update).topk(_RIVALS).indices.cpu())
        return torch.cat(found)

    def _descend(self, tokens: Tensor, evaluations: int, advance: Advance) -> None:
        labels, count = torch.searchsorted(tokens, self._labels), len(self._before.rest)
        with torch.no_grad():
            wanted = [
                self._head.logits(self._before, rows, 0.0, tokens).log_softmax(1)
                for rows in chunks(0, count, _CHUNK)
            ]

        def loss_of(index: int, rows: slice, logits: Tensor) -> Tensor:
            if index < len(self._fact_rows):
                short = log_odds_against(logits, labels[rows]).cpu() + _MARGIN
                return nn.functional.softplus(short, beta=2) @ self._weights[rows]
            now, then = logits.log_softmax(1), wanted[index - len(self._fact_rows)]
            divergence = nn.functional.kl_div(now, then, log_target=True, reduction="sum")
            return divergence * self._decoy_weight

        def objective() -> float:
            update = linear(self._whitener, self._variable.T)
            total, slope = self._variable.square().sum().item() / 2, torch.zeros_like(update)
            for index, rows in enumerate(self._fact_rows + self._decoy_rows):
                keys = self._features.keys[rows]
                shift = linear(keys, update).requires_grad_()
                loss = loss_of(index, rows, self._head.logits(self._features, rows, shift, tokens))
                slope += linear(torch.autograd.grad(loss, shift)[0].T.contiguous(), keys.T)
                total += loss.item()
            self._variable.grad = self._variable + linear(self._whitener, slope.T)
            advance(1)
            return total

        torch.optim.LBFGS(
            [self._variable],
            max_iter=evaluations,
            max_eval=evaluations,
            history_size=8,
            tolerance_grad=0,
            tolerance_change=1e-12,
            line_search_fn="strong_wolfe",
        ).step(objective)
