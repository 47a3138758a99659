"""Make a fingerprint: find queries, fit verifiers, then score models that played no part."""

import random
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.models.loading import load_tokenizer
from tllm.ops.core.options import RunOptions
from tllm.ops.core.ownership.keys import Arrays
from tllm.ops.core.progress import progress
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.fingerprint import inputs
from tllm.ops.fingerprint.key import ACCESSES, Access, FingerprintKey
from tllm.ops.fingerprint.probes import ImageProbe, ModelProbe, Outputs, load_probe
from tllm.ops.fingerprint.settings import FingerprintSettings, Kind, Method
from tllm.ops.fingerprint.subjects import ModelSource, Population
from tllm.ops.fingerprint.variants import VARIANTS, variants
from tllm.ops.fingerprint.verifiers import Verifier, answer_features, fit

_VARIED_NEGATIVES = 3  # more real models teach more than their variants would


@dataclass(frozen=True)
class Created:
    key: FingerprintKey
    arrays: Arrays
    metrics: dict[str, float]


def features(outputs: Outputs, access: Access, kind: Kind) -> Tensor:
    return outputs.scores if access == "scores" else answer_features(outputs.answers, kind)


def pick(queries: Any, rows: Tensor) -> Any:
    return queries[rows] if isinstance(queries, Tensor) else [queries[row] for row in rows]


class _Creator:
    def __init__(
        self, models: Population, settings: FingerprintSettings, options: RunOptions
    ) -> None:
        self._models, self._settings, self._options = models, settings, options
        self._chance = random.Random(secrets.randbits(256))  # --seed is no secret
        self.kind, self.names = models.protected.kind, models.protected.labels or inputs.NEXT_WORDS
        self._positives, self._negatives = [models.protected], list(models.fitting)
        self._varied: list[ModelSource] = []
        if settings.snapshots and settings.method != "distance":
            self._positives += models.snapshots
            self._negatives += [
                snapshot for model in models.fitting for snapshot in model.snapshots
            ]
            self._varied = [models.protected, *models.fitting[:_VARIED_NEGATIVES]]

    def _load(self, subject: ModelSource) -> ModelProbe[Any]:
        return load_probe(subject, self.names, self._options)

    def _probes(self, subjects: Sequence[ModelSource], queries: Any) -> Iterator[ModelProbe[Any]]:
        for subject in subjects:
            yield (probe := self._load(subject))
            if subject in self._varied:
                yield from variants(probe, queries, self._options.seed)

    def pool(self, corpus: Sequence[str]) -> tuple[Any, list[Outputs], list[Outputs]]:
        """Candidate queries, and the positive and negative models' outputs on them."""
        settings, sides = self._settings, (self._positives, self._negatives)
        if self.kind == "image-classifier":
            first = self._load(self._models.protected)
            assert isinstance(first, ImageProbe)
            queries: Any = inputs.random_images(settings.queries, first.shape, self._chance)
            held = [list(self._probes(side, queries)) for side in sides]
            if settings.method != "distance":
                queries = inputs.optimised_images(queries, held[0], held[1], settings, self._chance)
            probes = [iter(side) for side in held]
        else:
            count = max(settings.pool * (settings.method != "distance"), settings.queries)
            queries = inputs.strings(count, corpus, self._chance)
            probes = [self._probes(side, queries) for side in sides]
        found: tuple[list[Outputs], list[Outputs]] = [], []
        total = sum(map(len, sides)) + VARIANTS * len(self._varied)
        with progress("Asking the fitting models", total) as advance:
            for outputs, side in zip(found, probes, strict=True):
                for probe in side:
                    outputs.append(probe.outputs(queries))
                    advance(1)
        return queries, *found

    def calibration(
        self, queries: Any, verifiers: dict[Access, Verifier]
    ) -> dict[Access, list[float]]:
        found: dict[Access, list[float]] = {access: [] for access in verifiers}
        with progress("Calibrating", len(self._models.calibrating)) as advance:
            for probe in map(self._load, self._models.calibrating):
                for access, verifier in verifiers.items():
                    found[access].append(score_of(probe, queries, verifier, access, self.kind))
                advance(1)
        return found


def score_of(
    probe: ModelProbe[Any], queries: Any, verifier: Verifier, access: Access, kind: Kind
) -> float:
    asked = pick(queries, verifier.chosen)
    if access == "scores":
        return verifier.score(probe.scores(asked))
    return verifier.score(features(probe.outputs(asked), access, kind))


def _floor(own: float, siblings: Sequence[float], method: Method) -> float:
    """Halfway from the protected model to the best that an innocent one is expected to score.

    Verifiers that were fitted on siblings answer at random for an unrelated model. LiteGuard's
    then average a half, and MetaV's only one may say anything.
    """
    if method == "metav":
        return 1.0
    return (own + max([0.5 * (method == "liteguard"), *siblings])) / 2


@torch.no_grad()
def create_key(
    models: Population, corpus: Sequence[str], settings: FingerprintSettings, options: RunOptions
) -> Created:
    creator, verifiers, own = _Creator(models, settings, options), {}, {}
    queries, *sides = creator.pool(corpus)
    for access in ACCESSES:
        ours, theirs = (
            torch.stack([features(outputs, access, creator.kind) for outputs in side])
            for side in sides
        )
        verifier = fit(
            settings.method, ours, theirs, settings.queries, settings.steps, options.seed
        )
        verifiers[access] = verifier
        own[access] = verifier.score(ours[0, verifier.chosen])
    calibration = creator.calibration(queries, verifiers)
    causal = models.protected.checkpoint
    key = FingerprintKey(
        id=secrets.token_hex(8),
        method=settings.method,
        model_kind=creator.kind,
        weights=models.protected.weights_hash,
        names=creator.names,
        prompts=[] if isinstance(queries, Tensor) else queries,
        calibration=calibration,
        start_tokens=len(Encoder(load_tokenizer(causal)).start) if causal else 0,
        unlike=len(models.unlike),
        base=models.base,
        floors={a: _floor(own[a], calibration[a], settings.method) for a in own if models.base},
    )
    tensors = {f"{a}.{name}": t for a, v in verifiers.items() for name, t in v.tensors().items()}
    tensors |= {"images": inputs.in_bytes(queries)} if isinstance(queries, Tensor) else {}
    metrics = {"score": own["scores"], "answers_score": own["answers"]}
    metrics |= {"positives": len(sides[0]), "negatives": len(sides[1])}
    return Created(key, {name: tensor.numpy() for name, tensor in tensors.items()}, metrics)
