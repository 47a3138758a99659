"""Train a tagger, save its bundle, and measure the reloaded one beside the baselines."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tllm.ops.align.attributes import evidence
from tllm.ops.align.attributes.backbone import VisionBackbone
from tllm.ops.align.attributes.readout import decide, fit_readout
from tllm.ops.align.attributes.rows import FILE_NAME, WEIGHTS, AttributeManifest, ImageRow
from tllm.ops.align.attributes.settings import AttributeSettings
from tllm.ops.align.attributes.tagger import MARKERS, Seen, Tagger
from tllm.ops.core.checkpoints.files import ModelFiles
from tllm.ops.core.errors import InputError
from tllm.ops.core.lifecycle.memory import to_read
from tllm.ops.core.lifecycle.method import Findings, Method
from tllm.ops.core.lifecycle.outputs import Origin, origin_of
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.models.loading import load_tensors
from tllm.ops.core.models.pretrained import load_own_tokenizer
from tllm.ops.core.models.saving import save_tensors
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import progress
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.lineage import write_stored
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.descent import Descent
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.uncertainty import Estimates, uncertainty, values

_PLOT = "confusion.png"
_SAVE_SECONDS = 300
_SPARE_TOKENS = 4  # so that an answer that runs on is seen to


def open_tagger(
    base: ModelFiles,
    description: AttributeManifest,
    rows: Sequence[ImageRow],
    options: RunOptions,
    folder: Path | None = None,
) -> tuple[Tagger, list[Seen]]:
    """With the weights of the bundle in `folder`, or else untrained."""
    backbone = VisionBackbone(base, description.tile, choose_device(options.device))
    tagger = Tagger(backbone, description, options.seed)
    if folder:
        stored, own = load_tensors(folder / WEIGHTS), tagger.tensors
        if odd := [
            n
            for n in stored.keys() | own.keys()
            if n not in stored or n not in own or stored[n].shape != own[n].shape
        ]:
            raise InputError(f"{folder / WEIGHTS}: {min(odd)} does not fit the model.")
        for name, tensor in own.items():
            tensor.data.copy_(stored[name])
    seen = tagger.look(rows, trained=folder is not None)
    tagger.check_lengths(seen)
    return tagger, seen


def _in_parts(
    tagger: Tagger, seen: Sequence[Seen], score: Callable[[Sequence[Seen]], Tensor], task: str
) -> Tensor:
    found = []
    with progress(task, len(seen)) as advance:
        for part in tagger.parts(seen):
            found.append(score(part))
            advance(len(part))
    return torch.cat(found)


def _balanced(groups: Sequence[Sequence[Seen]], step: int, size: int, seed: int) -> list[Seen]:
    """Attributes take turns in a shuffled order, and each goes through its own rows in turn."""
    found = []
    for place in range(step * size, (step + 1) * size):
        turn, index = divmod(place, len(groups))
        group = Random(f"{seed}-{turn}").sample(groups, len(groups))[index]
        found.append(group[batch_at(turn, len(group), 1, seed)[0]])
    return found


def _train(
    tagger: Tagger,
    seen: Sequence[Seen],
    settings: AttributeSettings,
    resume_state: ResumeState,
    seed: int,
) -> list[dict[str, Any]]:
    groups: dict[int, list[Seen]] = {}
    for one in seen:
        for number in tagger.numbers(one):
            groups.setdefault(number, []).append(one)
    for number, group in groups.items():
        tagger.books.prototypes[number] = torch.cat([one.visual for one in group]).mean(0)

    def losses(step: int) -> Iterator[Tensor]:
        tagger.books.prototypes = descent.kept["prototypes"].to(tagger.model.device)
        size = settings.batch_size
        if settings.balance:
            batch = _balanced(list(groups.values()), step, size, seed)
        else:
            batch = [seen[row] for row in batch_at(step, len(seen), size, seed)]
        yield from tagger.losses(batch)
        descent.kept["prototypes"] = tagger.books.prototypes

    descent = Descent(tagger.parameters.values(), losses)
    descent.kept["prototypes"] = tagger.books.prototypes
    steps = math.ceil(settings.epochs * math.ceil(len(seen) / settings.batch_size))
    plan = replace(
        TrainPlan.constant(steps, settings.lr), schedule="linear", warmup_steps=steps // 20
    )
    log = Loop(descent, plan, resume_state, _SAVE_SECONDS).run()
    tagger.books.prototypes = descent.kept["prototypes"]
    return log


def _answer_scores(tagger: Tagger, tests: Sequence[Seen], chosen: Tensor) -> Estimates:
    """On the rows that have an answer, after the attributes that the model itself chose."""
    if not (rows := [at for at, seen in enumerate(tests) if seen.row.answer]):
        return {}
    expected, given = [tests[row].row.answer or "" for row in rows], list[str]()
    longest = max(map(len, tagger.model.tokenizer(expected).input_ids)) + _SPARE_TOKENS
    with progress("Answering", len(rows)) as advance:
        for part in tagger.parts([tests[row] for row in rows]):
            given += tagger.answers(part, chosen[rows[len(given) :][: len(part)]], longest)
            advance(len(part))
    return evidence.answer_scores(expected, given)


def _save_tokenizer(
    base: ModelFiles, description: AttributeManifest, known: int, folder: Path
) -> None:
    tokenizer = load_own_tokenizer(base.folder, str(base.folder))
    spare = [f"<|unused_{number}|>" for number in range(len(tokenizer), known)]
    added = [*spare, *MARKERS, *(attribute.token for attribute in description.attributes)]
    if len(tokenizer) > known or tokenizer.add_tokens(added, special_tokens=True) != len(added):
        raise InputError(f"{base.folder}: an attribute's token is in its vocabulary. Rename it.")
    tokenizer.save_pretrained(folder)


class AttributeTuning(Method[Origin]):
    def __init__(
        self,
        base: ModelFiles,
        description: AttributeManifest,
        taught: Sequence[ImageRow],
        unseen: Sequence[ImageRow],
        settings: AttributeSettings,
        options: RunOptions,
        resume: bool,
    ) -> None:
        self._base, self._description = base, description
        self._taught, self._unseen = taught, unseen
        self._settings, self._options, self._resume = settings, options, resume
        self.source, self.settings = Origin(base.weights_hash), settings.model_dump()

    def plan(self) -> dict[str, Any]:
        sizes = {"examples": len(self._taught), "held_out": len(self._unseen)}
        sizes["attributes"] = len(self._description.attributes)
        return {"plan": self.settings, **sizes, "estimate": to_read([self._base], self._options)}

    def run(self, space: Workspace) -> Origin:
        base, description, settings = self._base, self._description, self._settings
        taught, unseen, options = self._taught, self._unseen, self._options
        rows = [(row.picture.digest, row.attributes, row.question, row.answer) for row in taught]
        key = cache.digest(description.model_dump(), rows, settings.model_dump(), options.seed)
        resume_state = ResumeState(space.progress, key, resume=self._resume)
        tagger, seen = open_tagger(base, description, [*taught, *unseen], options)
        _save_tokenizer(base, description, tagger.model.architecture.vocabulary, space.staged)
        examples, tests, per_row = seen[: len(taught)], seen[len(taught) :], description.per_row
        known = tagger.truths(examples)
        common = (known.float().mean(0) - 0.5).expand(len(tests), -1)
        self._guesses = guesses = {"majority": decide(common, per_row).chosen}
        if settings.baselines:
            hint = f" Choose from: {', '.join(a.keyword for a in description.attributes)}."
            untuned = _in_parts(
                tagger, tests, partial(tagger.keyword_logits, hint=hint), "Zero-shot"
            )
            # A keyword's probability says nothing of how many apply, so it gets the fewest.
            guesses["zero-shot"] = decide(untuned, per_row).chosen
            features = torch.stack([one.visual.mean(0) for one in seen])
            probe = fit_readout(features[: len(known)], known, balance=True)
            guesses["linear probe"] = decide(linear(features[len(known) :], *probe), per_row).chosen
        self._log = _train(tagger, examples, settings, resume_state, options.seed)
        tagger.readout = tagger.trained_rows.clone(), torch.zeros(known.shape[1])
        if settings.refit:
            # Like images give nearly one state, and a short descent does not tell them apart.
            states = _in_parts(
                tagger, tagger.look(taught, trained=True), tagger.states, "Refitting"
            )
            tagger.readout = fit_readout(states, known, balance=settings.balance)
        save_tensors(space.staged / WEIGHTS, tagger.tensors)
        write_stored(space.staged / FILE_NAME, description)
        return origin_of(space.staged / WEIGHTS)

    def measure(self, saved: Origin, space: Workspace) -> Findings:
        base, description, settings = self._base, self._description, self._settings
        unseen, options, guesses, log = self._unseen, self._options, self._guesses, self._log
        tagger, tests = open_tagger(base, description, unseen, options, space.staged)
        truths, names = (
            tagger.truths(tests),
            [attribute.name for attribute in description.attributes],
        )
        if settings.refit and settings.baselines:
            guesses["without the refit"] = _in_parts(
                tagger, tests, lambda part: tagger.spoken(part).chosen, "Testing without the refit"
            )
        guesses[settings.method] = chosen = _in_parts(
            tagger, tests, lambda part: tagger.guess(part).chosen, "Testing"
        )
        scores = {
            name: evidence.accuracies(truths, found, several=description.several)
            for name, found in guesses.items()
        }
        own = evidence.confusion(truths, chosen)
        (space.staged / _PLOT).write_bytes(evidence.draw(own, names))
        found = scores[settings.method] | _answer_scores(tagger, tests, chosen)
        found |= {f"{k}_before": v for k, v in scores.get("zero-shot", {}).items()}
        details = {
            "table": [{"method": name} | values(figures) for name, figures in scores.items()],
            "attributes": names,
            "confusion": own.tolist(),
        }
        metrics = values(found) | {"loss": log[-1]["loss"], "steps": len(log)}
        return Findings(metrics, [], details | uncertainty(found), files={"plot": _PLOT})
