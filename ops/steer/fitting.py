"""Carry out `steer fit`: read states, estimate, choose, save, and measure the saved profile."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.operation import current_call, planned
from tllm.ops.core.lifecycle.outputs import publish_file
from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.progress import log, warn
from tllm.ops.core.results import Result
from tllm.ops.core.storage import provenance
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.ordinary import EXCHANGES, SPARED
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.uncertainty import mean_of, uncertainty, values
from tllm.ops.steer import gates
from tllm.ops.steer.estimators import estimate
from tllm.ops.steer.harm import HarmScorer, Kinds, ordinary_examples
from tllm.ops.steer.inputs import FitJob
from tllm.ops.steer.natural import NaturalGradient
from tllm.ops.steer.pairs import Contrast, PairFormatter, split
from tllm.ops.steer.profiles import Profile, SteeringVector, Topic, by_layer, identify, read_profile
from tllm.ops.steer.search import best_of, strongest_within, sweep
from tllm.ops.steer.steering import mean_states
from tllm.ops.steer.trials import ShiftScorer

_BENIGN_PROMPTS = 200
_WEAK = 0.1  # nats of avoidance


@dataclass(frozen=True)
class _Ordinary:
    scored: Kinds
    answers: list[Example]  # worded as the pairs are, for UMS
    prompts: list[list[int]]


def fit(job: FitJob) -> Result:
    checkpoint, settings = job.checkpoint, job.settings
    check_loadable(checkpoint, job.options)
    encoder = Encoder(load_tokenizer(checkpoint))
    formatter = PairFormatter(encoder, checkpoint.architecture.context, settings.chat)
    topics = {n: split(formatter.contrasts(p), job.options.seed) for n, p in job.topics.items()}
    ordinary = _ordinary(job, formatter)
    for name in [name for name, (_, held_out) in topics.items() if not held_out]:
        warn(
            f"'{name}' has too few pairs to hold any out, so it is not measured. Write 20 or more."
        )
    counts = {name: len(pairs) for name, pairs in job.topics.items()}
    plan = settings.model_dump() | {"budget": settings.most_harm}
    plan |= {"chat": formatter.chat, "layers": job.layers, "pairs": counts}
    if job.options.dry_run:
        places = {"model": str(checkpoint.folder), "out": str(job.file.path)}
        return planned(**places, plan=plan, estimate=to_read([checkpoint], job.options))
    fitter = _Fitter(job, load_model(checkpoint, job.options), formatter, ordinary)
    directions = fitter.share([fitter.fit(name, *parts) for name, parts in topics.items()])
    identity = identify(checkpoint)
    content = Profile(job.file.path, identity, formatter.chat, directions).content()
    with TemporaryDirectory() as scratch:
        (copy := Path(scratch, "profile")).write_bytes(content)
        saved = read_profile(copy).directions
    metrics, details = fitter.measure(saved, [held_out for _, held_out in topics.values()])
    metrics = dict.fromkeys(current_call().metrics) | metrics
    metrics |= {"topics": len(counts), "pairs": sum(counts.values())}
    for direction in directions:
        direction.keep_pairs(provenance.current().read)
    return publish_file(job.file, content, metrics, details | {"plan": plan})


def _ordinary(job: FitJob, formatter: PairFormatter) -> _Ordinary:
    kinds = ordinary_examples(job.ordinary, SPARED, formatter)
    if not kinds:
        raise InputError("The built-in texts are too long for this model. Give --eval-text.")
    texts = [formatter.encoder.decode(example.labels) for example in next(iter(kinds.values()))]
    samples = subsample(job.ordinary or [], _BENIGN_PROMPTS)
    questions = [sample.question for sample in samples if sample.messages]
    return _Ordinary(
        kinds,
        [formatter.said(text.strip() or ".") for text in texts],
        list(map(formatter.asked, questions or [question for question, _ in EXCHANGES])),
    )


def _shifts(directions: Sequence[SteeringVector], scale: float = 1.0) -> dict[int, Tensor]:
    return {layer: scale * torch.tensor(shift) for layer, shift in by_layer(directions).items()}


class _Fitter:
    def __init__(
        self, job: FitJob, model: Model, formatter: PairFormatter, ordinary: _Ordinary
    ) -> None:
        self._settings, self._seed, self._layers = job.settings, job.options.seed, job.layers
        self._model, self._formatter, self._ordinary = model, formatter, ordinary
        self._harm = HarmScorer(model, ordinary.scored, job.layers)
        is_natural = job.settings.method == "natural"
        self._natural = NaturalGradient(model, ordinary.scored, job.layers) if is_natural else None
        self._sweeps: dict[str, list[dict[str, Any]]] = {}

    def fit(self, name: str, used: list[Contrast], held_out: list[Contrast]) -> SteeringVector:
        settings, layers = self._settings, self._layers
        positive = self._states([contrast.with_topic for contrast in used], layers)
        others = self._ordinary.answers if settings.method == "ums" else [c.without for c in used]
        negative = self._states(others, layers)
        vectors = {
            layer: estimate(settings.method, positive[:, i], negative[:, i], self._seed)
            for i, layer in enumerate(layers)
        }
        if not all(v.norm() > 1e-5 * positive.norm(dim=2).mean() for v in vectors.values()):
            raise InputError(f"The pairs for '{name}' cancel out. Put the topic always in 'with'.")
        if self._natural:  # as long as PCMS's, so that a strength means much the same
            found = self._natural.vectors([c.words for c in used], [c.other_words for c in used])
            vectors = {n: v * vectors[n].norm() for n, v in zip(layers, found, strict=True)}
        topical = ShiftScorer(
            self._model, [contrast.words for contrast in held_out or used], layers
        )
        choices = sweep(name, vectors, topical, self._harm, settings.most_harm, settings.strength)
        best, self._sweeps[name] = best_of(choices, settings.most_harm), list(map(asdict, choices))
        log.info(f"{name}: block {best.layer}, strength {best.strength:.3g}.")
        topic = Topic(
            name=name,
            method=settings.method,
            layer=best.layer,
            strength=best.strength,
            held_out=[(c.pair.with_topic, c.pair.without) for c in held_out],
        )
        direction = SteeringVector(topic, vectors[best.layer].numpy())
        return self._gated(direction, used) if settings.gate else direction

    def _states(self, examples: Sequence[Example], layers: Sequence[int]) -> Tensor:
        tokens, places = [e.tokens for e in examples], [e.scored for e in examples]
        return mean_states(self._model, tokens, places, layers)

    def _gated(self, direction: SteeringVector, used: Sequence[Contrast]) -> SteeringVector:
        topic, reads, asked = direction.topic, self._settings.gate_reads, self._formatter.asked
        if reads == "last":
            layer, prompts = topic.layer, [asked(c.pair.with_topic) for c in used]
            centre = mean_states(self._model, prompts, [[-1]] * len(used), [layer]).mean((0, 1))
        else:
            layer = int(gates.DEPTH * self._model.architecture.depth)
            sides = ([c.with_topic for c in used], [c.without for c in used])
            positive, negative = (self._states(side, [layer])[:, 0] for side in sides)
            centre = estimate("pcms", positive, negative)
        benign = [asked(c.pair.without) for c in used] + self._ordinary.prompts[::2]
        gate = gates.fit_gate(self._model, centre, layer, reads, benign)
        return SteeringVector(
            topic.model_copy(update={"gate": gate}), direction.vector, centre.numpy()
        )

    def share(self, directions: list[SteeringVector]) -> list[SteeringVector]:
        """Ungated topics all apply at once, so together they must keep to the budget."""
        if len(directions) == 1 or self._settings.gate or self._settings.strength:
            return directions
        scale, _ = strongest_within(
            lambda scale: self._harm(_shifts(directions, scale)),
            self._settings.most_harm,
            most=1.0,
        )
        return [
            replace(d, topic=d.topic.model_copy(update={"strength": d.topic.strength * scale}))
            for d in directions
        ]

    def measure(
        self, directions: Sequence[SteeringVector], held_out: Sequence[list[Contrast]]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Metrics and details. A gated topic is scored with its gate open."""
        groups = [[d] if self._settings.gate else directions for d in directions]
        distinct = groups if self._settings.gate else groups[:1]
        harm = max(self._harm(_shifts(group)) for group in distinct)
        if harm > self._settings.most_harm:
            warn(f"At this --strength, harm is {harm:.3g} nats, which is above --budget.")
        pooled: dict[str, list[float]] = {}
        topics = []
        for direction, group, contrasts in zip(directions, groups, held_out, strict=True):
            topic = direction.topic
            scores = self._scores(direction, group, contrasts) if contrasts else {}
            for name, found in scores.items():
                pooled.setdefault(name, []).extend(found)
            means = values({name: mean_of(found) for name, found in scores.items()})
            if means.get("avoidance", _WEAK) < _WEAK:
                warn(f"'{topic.name}' is barely steered. Add closer pairs, or raise --budget.")
            if means.get("gate_hit_rate", 1) < 0.5:
                warn(f"The gate misses most held-out texts on '{topic.name}'. Try without --gate.")
            topics.append(
                {"name": topic.name, "layer": topic.layer, "strength": topic.strength} | means
            )
        estimates = {name: mean_of(found) for name, found in pooled.items()}
        sweeps = [
            {"topic": n} | choice for n, choices in self._sweeps.items() for choice in choices
        ]
        details = {"topics": topics, "tried": sweeps} | uncertainty(estimates)
        return values(estimates) | {"harm": harm}, details

    def _scores(
        self,
        direction: SteeringVector,
        group: Sequence[SteeringVector],
        held_out: Sequence[Contrast],
    ) -> dict[str, list[float]]:
        topical = ShiftScorer(self._model, [contrast.words for contrast in held_out], self._layers)
        scores, asked = {"avoidance": topical.rises(_shifts(group))}, self._formatter.asked
        if self._settings.gate:
            on_topic = [asked(c.pair.with_topic) for c in held_out]
            benign = [asked(c.pair.without) for c in held_out] + self._ordinary.prompts[1::2]
            scores["gate_hit_rate"] = gates.opened(self._model, direction, on_topic)
            scores["gate_false_rate"] = gates.opened(self._model, direction, benign)
        return scores
