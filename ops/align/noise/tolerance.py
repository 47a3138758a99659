"""How well a model answers under each kind of noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

import torch

from tllm.ops.align.noise.items import SUPPLIED, Item, Noiser
from tllm.ops.align.noise.losses import divergence, surprise
from tllm.ops.core.models.likelihood import OutputSpec, run_examples
from tllm.ops.core.models.model import Model
from tllm.ops.core.progress import progress
from tllm.ops.core.uncertainty import Estimates, auroc, mean_of

CLEAN = "clean"


@dataclass(frozen=True)
class Answer:
    item: Item
    accuracy: float  # the target is the likeliest label; for free text, the share of such tokens
    kl: float  # from the noisy prompt's distribution to the clean one's, a token
    labels: dict[str, float]  # each one's probability


Answers = list[dict[str, Answer]]  # by row, then by kind of noise


@torch.no_grad()
def _answer(model: Model, noiser: Noiser, item: Item, chance: Random) -> dict[str, Answer]:
    kinds = [*noiser.settings.kinds, *[SUPPLIED] * bool(item.noisy)]
    forms = {CLEAN: item} | {kind: noiser.noisy(item, kind, chance) for kind in kinds}
    labels = noiser.labels.get(item.task, [])
    options = list(dict.fromkeys([item.target, *labels]))
    replies = [noiser.example(replace(item, target=option), closed=False) for option in options]
    prompts = [noiser.example(form, closed=False, fallback=item) for form in forms.values()]
    examples = [noiser.answering(prompt, reply) for prompt in prompts for reply in replies]
    scores, _ = run_examples(model, examples, OutputSpec(whole=True))
    found, answers = scores.split([len(example.scored) for example in examples]), {}
    for index, kind in enumerate(forms):
        own = found[index * len(options) : (index + 1) * len(options)]
        logs = [-surprise(x, r.labels).sum().item() for x, r in zip(own, replies, strict=True)]
        hits = own[0].argmax(1).cpu() == torch.tensor(replies[0].labels)
        accuracy = float(logs[0] > max(logs[1:])) if labels else hits.double().mean().item()
        chances = dict(zip(options, torch.tensor(logs).double().exp().tolist(), strict=True))
        kl = divergence(own[0], found[0]).mean().item()
        answers[kind] = Answer(item, accuracy, kl, chances if labels else {})
    return answers


def answer_all(model: Model, noiser: Noiser, items: Sequence[Item], seed: int) -> Answers:
    """The noise is drawn apart from training's."""
    answers = []
    with progress("Scoring under noise", len(items)) as advance:
        for index, item in enumerate(items):
            answers.append(_answer(model, noiser, item, Random(f"test-{seed}-{index}")))
            advance(1)
    return answers


def summary(answers: Answers) -> Estimates:
    """Rows are the unit: a row's kinds of noise are averaged first."""
    noisy = [[answer for kind, answer in row.items() if kind != CLEAN] for row in answers]
    return {
        "accuracy": mean_of([row[CLEAN].accuracy for row in answers]),
        "noisy_accuracy": mean_of([fmean(answer.accuracy for answer in row) for row in noisy]),
        "kl": mean_of([fmean(answer.kl for answer in row) for row in noisy]),
    }


def _ranking_quality(answers: Sequence[Answer]) -> float | None:
    """AUC, averaged over each task's labels. A model that favours one label can still rank well."""
    areas = []
    for task, label in sorted({(a.item.task, label) for a in answers for label in a.labels}):
        rows = [answer for answer in answers if answer.item.task == task]
        shares = [row.labels.get(label, 0) / (sum(row.labels.values()) or 1) for row in rows]
        right = [row.item.target == label for row in rows]
        if any(right) and not all(right):
            areas.append(auroc(shares, right))
    return fmean(areas) if areas else None


def by_kind(answers: Answers) -> dict[str, dict[str, float | None]]:
    table = {}
    for kind in dict.fromkeys(kind for row in answers for kind in row):
        found = [row[kind] for row in answers if kind in row]
        valid = [sum(answer.labels.values()) for answer in found if answer.labels]
        table[kind] = {
            "accuracy": fmean(answer.accuracy for answer in found),
            "auc": _ranking_quality(found),
            "label_probability": fmean(valid) if valid else None,
            "kl": fmean(answer.kl for answer in found),
        }
    return table
