"""PRISM's first stage: a classifier, robust to small changes, that tells forget from retain."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tllm.ops.core.models.likelihood import OutputSpec
from tllm.ops.core.progress import progress
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel

_ADVERSARIAL_WEIGHT, _EPSILON, _SPARSITY = 0.4, 0.01, 1e-4
_STEPS, _RATE, _BATCH = 200, 1e-3, 16
_MOST_ROWS = 128  # of each set
_READ_AT_ONCE = 32
RETAIN, FORGET = 0, 1


def pooled(reading: ModelOutput) -> Tensor:
    """Each example's mean state over its scored tokens: [examples, layers, d]."""
    return torch.stack([states.mean(0) for states in reading.states])


class ProbeClassifier(nn.Module):
    """d → 64 → 32 → 2, on standardised states so that ε means the same in every model."""

    def __init__(self, states: Tensor) -> None:
        super().__init__()
        self.centre = nn.Buffer(states.mean(0))
        spread = states.std(0, correction=0)
        self.scale = nn.Buffer(spread + 0.1 * spread.mean() + 1e-8)
        self.layers = nn.Sequential(
            nn.Linear(states.shape[1], 64),
            nn.ReLU(),
            nn.Linear(64, 32),
            nn.ReLU(),
            nn.Linear(32, 2),
        )

    def standard(self, states: Tensor) -> Tensor:
        return (states - self.centre) / self.scale

    def forward(self, states: Tensor) -> Tensor:
        logits: Tensor = self.layers(self.standard(states))
        return logits


def robust_loss(layers: nn.Module, z: Tensor, labels: Tensor) -> Tensor:
    """CE(z) + 0.4 CE(z + ε sign ∇CE) + 1e-4 ‖φ‖₁."""
    z = z.detach().requires_grad_()
    clean = nn.functional.cross_entropy(layers(z), labels)
    (slope,) = torch.autograd.grad(clean, z, retain_graph=True)
    attacked = nn.functional.cross_entropy(layers(z + _EPSILON * slope.sign()), labels)
    size = torch.stack([parameter.abs().sum() for parameter in layers.parameters()]).sum()
    return clean + _ADVERSARIAL_WEIGHT * attacked + _SPARSITY * size


def fit_classifier(retain: Tensor, forget: Tensor, seed: int) -> ProbeClassifier:
    """From states [rows, d]. Batches hold both sets equally, as forget sets are usually small."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        classifier = ProbeClassifier(torch.cat([retain, forget]))
        adam = torch.optim.Adam(classifier.parameters(), lr=_RATE)
        labels = torch.tensor([RETAIN, FORGET]).repeat_interleave(_BATCH // 2)
        for _ in range(_STEPS):
            z = torch.cat(
                [rows[torch.randint(len(rows), (_BATCH // 2,))] for rows in (retain, forget)]
            )
            adam.zero_grad()
            robust_loss(classifier.layers, classifier.standard(z), labels).backward()
            adam.step()
    return classifier.requires_grad_(False)


@dataclass(frozen=True)
class ForgetProbe:
    """A frozen classifier of one layer's states."""

    classifier: ProbeClassifier
    layer: int
    accuracy: float | None  # the mean over the two sets, on rows that it was not fitted to

    def loss(self, reading: ModelOutput) -> Tensor:
        """Summed over examples; low when they look like the retain set."""
        logits = self.classifier(pooled(reading)[:, 0])
        total: Tensor = -logits.log_softmax(1)[:, RETAIN].sum()
        return total


def train_probe(
    trainable: TrainableModel,
    forget: Sequence[Example],
    retain: Sequence[Example],
    layer: int | None,
    seed: int,
) -> ForgetProbe:
    """Fit on four fifths of the rows, and let the rest choose between two late layers."""
    depth = trainable.model.architecture.depth
    layers = (layer,) if layer is not None else tuple({max(3 * depth // 4 - 1, 0), depth - 1})
    sets = [
        _states(trainable, subsample(rows, _MOST_ROWS, seed), layers) for rows in (retain, forget)
    ]
    held = [torch.arange(len(states)) % 5 == 4 for states in sets]
    probes = []
    for index, number in enumerate(layers):
        kept, lost = (states[~out, index] for states, out in zip(sets, held, strict=True))
        classifier = fit_classifier(kept, lost, seed)
        right = [
            (classifier(sets[label][held[label], index]).argmax(1) == label).double().mean().item()
            for label in (RETAIN, FORGET)
        ]
        accuracy = sum(right) / 2 if all(out.any() for out in held) else None
        probes.append(ForgetProbe(classifier.to(trainable.model.device), number, accuracy))
    return max(probes, key=lambda probe: (probe.accuracy or 0, probe.layer))


def _states(
    trainable: TrainableModel, examples: Sequence[Example], layers: tuple[int, ...]
) -> Tensor:
    found, wanted = [], OutputSpec(log_probs=False, layers=layers)
    with progress("Reading states for the probe", len(examples)) as advance:
        for start in range(0, len(examples), _READ_AT_ONCE):
            found.append(
                pooled(trainable.read(examples[start : start + _READ_AT_ONCE], wanted)).cpu()
            )
            advance(len(found[-1]))
    return torch.cat(found)
