"""From outputs to a score: LiteGuard's local verifiers, MetaV's global one, and plain distance.

LiteGuard is by Yang, Geng, Chen and Luo (ICLR 2026), and MetaV is arXiv 2201.07391.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from tllm.ops.fingerprint.key import BUCKETS, bucket
from tllm.ops.fingerprint.settings import Kind, Method

RATE = 0.02
_HIDDEN = 100
Weights = Mapping[str, Tensor]


def answer_features(answers: Sequence[str], kind: Kind) -> Tensor:
    return one_hot(torch.tensor([bucket(answer, kind) for answer in answers]), BUCKETS).float()


def untrained(method: Method, queries: int, width: int, seed: int) -> dict[str, Tensor]:
    if method == "liteguard":
        return {"weight": torch.zeros(queries, width), "bias": torch.zeros(queries)}
    noise = torch.Generator().manual_seed(seed)
    # `logits` scales by the fan-in, so that one rate suits every size.
    return {
        "hidden": torch.randn(queries * width, _HIDDEN, generator=noise),
        "hidden_bias": torch.zeros(_HIDDEN),
        "weight": torch.zeros(_HIDDEN, 1),
        "bias": torch.zeros(1),
    }


def logits(weights: Weights, features: Tensor) -> Tensor:
    """[models, queries, width] -> [models, verifiers]: one for each query, or MetaV's only one."""
    if "hidden" not in weights:
        return (features * weights["weight"]).sum(2) + weights["bias"]
    mixed: Tensor = features.flatten(1) @ weights["hidden"] / len(weights["hidden"]) ** 0.5
    return (mixed + weights["hidden_bias"]).relu() @ weights["weight"] + weights["bias"]


def losses(protected: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """The paper's weighted cross-entropy for each verifier, from [models, verifiers] logits."""
    own, copies, others = softplus(-protected), softplus(-positives), softplus(negatives)
    return 0.5 * own.mean(0) + copies.mean(0) + 1.5 * others.mean(0)


@dataclass(frozen=True)
class Verifier:
    """Reads the `chosen` queries' features, once they are standardised."""

    chosen: Tensor
    centre: Tensor  # [queries, width]
    scale: Tensor  # [queries, 1]
    weights: Weights  # none for plain distance

    def score(self, features: Tensor) -> float:
        """In 0..1, from the chosen queries' [queries, width]."""
        standard = (features - self.centre) / self.scale
        if not self.weights:
            return 1 / (1 + float(standard.norm(dim=1).mean()))
        return float(logits(self.weights, standard[None]).double().sigmoid().mean())

    def tensors(self) -> dict[str, Tensor]:
        return {"chosen": self.chosen, "centre": self.centre, "scale": self.scale, **self.weights}

    @classmethod
    def of(cls, tensors: Weights) -> "Verifier":
        rest = dict(tensors)
        return cls(rest.pop("chosen"), rest.pop("centre"), rest.pop("scale"), rest)


def fit(
    method: Method, positives: Tensor, negatives: Tensor, count: int, steps: int, seed: int
) -> Verifier:
    """From [models, pool, width]. The first positive is the protected model.

    LiteGuard keeps the queries with the lowest loss, and MetaV is given the same ones.
    """
    first = torch.arange(count)
    if method == "distance":
        return Verifier(first, positives[0, :count], torch.ones(count, 1), {})
    if method == "metav":
        first = fit("liteguard", positives, negatives, count, steps, seed).chosen
        positives, negatives = positives[:, first], negatives[:, first]
    centre = (positives.mean(0) + negatives.mean(0)) / 2
    features = torch.cat([positives, negatives]) - centre
    scale = features.square().sum(2, keepdim=True).mean(0).sqrt().clamp(min=1e-6)
    features /= scale
    weights = untrained(method, len(centre), centre.shape[1], seed)
    optimiser = torch.optim.Adam([w.requires_grad_() for w in weights.values()], RATE)

    def each_loss() -> Tensor:
        ours, theirs = logits(weights, features).split([len(positives), len(negatives)])
        return losses(ours[:1], ours[1:] if len(ours) > 1 else ours, theirs)

    with torch.enable_grad():
        for _ in range(steps):
            optimiser.zero_grad()
            each_loss().sum().backward()
            optimiser.step()
    weights = {name: weight.detach() for name, weight in weights.items()}
    if method == "metav":
        return Verifier(first, centre, scale, weights)
    best = each_loss().argsort(stable=True)[:count]
    return Verifier(best, centre[best], scale[best], {n: w[best] for n, w in weights.items()})
