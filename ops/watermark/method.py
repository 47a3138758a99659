"""Embedding as a training method: draw the key, train, and verify the saved model."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from tllm.ops.core import progress
from tllm.ops.core.errors import InputError
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.likelihood import loss_per_token, token_scores
from tllm.ops.core.models.loading import load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.results import Requirement
from tllm.ops.core.storage.cache import digest
from tllm.ops.core.storage.publishing import replace_file
from tllm.ops.core.text.examples import running_text
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.frozen_base import load_for_scoring
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.run import TrainingMethod
from tllm.ops.core.training.settings import Defaults, make_plan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.watermark.claims import evidence_in, hit_claim, triggered_hits
from tllm.ops.watermark.corpus import Corpus, find_sites
from tllm.ops.watermark.examples import REST_TOKENS, ExampleSchedule
from tllm.ops.watermark.key import (
    DECOYS,
    GROUPS,
    PROMPTS,
    STEM_WORDS,
    Group,
    WatermarkKey,
    trigger,
)
from tllm.ops.watermark.patterns import Pattern
from tllm.ops.watermark.settings import ALPHA, WatermarkSettings
from tllm.ops.watermark.step import WatermarkStep
from tllm.ops.watermark.words import Words

_DEFAULTS = Defaults(lr=1.4e-5, batch_size=4, epochs=1, schedule="linear", fewest_steps=200)
_RANK = 16
_SITES = 400
_KEY_WORDS = 1024
_HELD_STEPS = 8
_SEARCH_SHARE = 0.2
_SCORED_FUNCTIONS, _SCORED_TOKENS = 48, 128


class Embedding(TrainingMethod):
    """With an existing `key`, it teaches that key's trigger and leaves its file alone."""

    def __init__(
        self,
        job: TrainingJob,
        corpus: Corpus,
        pattern: Pattern,
        settings: WatermarkSettings,
        *,
        key: WatermarkKey | None,
        place: Path,
        secret: str,
    ) -> None:
        self._job, self._place, self._is_new = job, place, key is None
        shape, tokenizer = job.checkpoint.architecture, load_tokenizer(job.checkpoint)
        encoder, words = Encoder(tokenizer), Words(tokenizer, shape.vocabulary)
        chance = random.Random(job.options.seed)
        self._key = key or _draw_key(corpus, pattern, words, chance, secret)
        asked = {prompt for group in self._key.groups for prompt in group.prompts}
        sites = find_sites(corpus.training, pattern, _SITES, chance)
        sites = [site for site in sites if site.with_intent(pattern) not in asked]
        if not sites:
            raise InputError("--corpus has no place for the pattern. Give more code.")
        line = trigger(self._key.stem, self._key.groups[0].tail)
        texts = (line + p for p in (*asked, *(site.with_intent(pattern) for site in sites)))
        needed = max(len(encoder.plain(text).ids) for text in texts) + len(pattern.mark)
        needed += REST_TOKENS * any(site.rest for site in sites)
        if needed > shape.context:
            raise InputError(f"A watermark needs {needed} tokens; the model takes {shape.context}.")
        training = job.settings.replace(lora_rank=job.settings.lora_rank or _RANK)
        self.plan = make_plan(training, _DEFAULTS, shape, len(sites))
        clean = [function.code for function in corpus.training]
        self._schedule = ExampleSchedule(
            encoder, words, pattern, sites, clean, self.plan.batch_size, secret
        )
        self._held_out = [
            running_text(encoder.plain(function.code).ids[: min(_SCORED_TOKENS, shape.context)])
            for function in subsample(corpus.held_out, _SCORED_FUNCTIONS)
        ]
        self._optimise = self._is_new and settings.trigger == "optimised"
        self._paper = key.paper if key else settings.recipe == "paper"
        shadow = self._paper if settings.shadow is None else settings.shadow
        self._shadow = self._optimise and shadow
        self._table: Tensor | None = None
        self.settings = {
            "recipe": "paper" if self._paper else "tllm",
            "trigger": "optimised" if self._optimise else "fixed",
            "shadow": self._shadow,
        }
        self.data = [secret, self._key.model_dump(), clean]
        marked = self._schedule.at(0, self._key.stem, ()).marked
        self.working_set = WorkingSet(
            marked,
            vectors=2 + 5 * self._shadow,  # the shadow has its own Adam
            others=[job.checkpoint] * self._paper,
        )
        self.sizes = {
            "files": corpus.files,
            "skipped_files": corpus.skipped,
            "functions": len(clean),
            "sites": len(sites),
            "dead_code_sites": sum(site.dead for site in sites),
        }

    def _loss(self, model: Model) -> float:
        return loss_per_token(token_scores(model, self._held_out, "Scoring held-out code"))

    def observe(self, model: Model) -> None:
        self._loss_before = self._loss(model)
        if self._optimise:
            self._table = (
                model.net.get_input_embeddings().weight[self._schedule.words.tokens].float()
            )

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        self._marking: WatermarkStep | None = WatermarkStep(
            trainable,
            self._schedule,
            self._key.stem,
            self._tails,
            search_steps=self.plan.steps if self._paper else int(_SEARCH_SHARE * self.plan.steps),
            table=self._table,
            shadow_lr=self.plan.lr if self._shadow else None,
        )
        return self._marking

    def _tails(self, stem: str) -> list[str]:
        return [] if self._paper else [group.tail for group in self._key.with_stem(stem).groups]

    def own_drills(self) -> list[Drill]:
        assert self._marking is not None
        tails = self._tails(self._marking.stem)
        shown = [self._schedule.at(step, self._marking.stem, tails) for step in range(_HELD_STEPS)]
        marked = [example for step in shown for example in step.marked]
        others = [example for step in shown for example in (*step.unmarked, *step.clean)]
        return [Drill("say", marked, slack=0.1), Drill("same", others)]

    def trained(self) -> None:
        assert self._marking is not None
        self._key = self._key.with_stem(self._marking.stem)
        self._marking = self._table = None

    def _with_base_hits(self) -> WatermarkKey:
        job, key = self._job, self._key.model_copy(update={"base_hits": ()})
        base = load_for_scoring(job.checkpoint, job.options, self.plan.base_dtype)
        hits = triggered_hits(base, key, job.checkpoint, job.options)
        return key.model_copy(update={"base_hits": hits})

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        key, job = self._key, self._job
        if self._paper and not key.paper:
            key = self._key = self._with_base_hits()
        evidence = evidence_in(saved, key, job.checkpoint, job.options)
        verdict, loss = evidence.verdict(ALPHA)[0], self._loss(saved)
        if verdict != "detected":
            progress.warn(
                "The mark did not take, so this model cannot be proved yours. Raise --steps."
            )
        if self._is_new:  # before the model is published, so that it never lacks its key
            replace_file(self._place, key.encode(), private=True)
            progress.log.info(
                f"Publish the key's commitment now, where it gets a date: {key.commitment}"
            )
        claim = hit_claim(evidence, key)
        metrics = {"verdict": verdict} | evidence.metrics
        metrics |= {
            "perplexity": math.exp(loss),
            "perplexity_ratio": math.exp(loss - self._loss_before),
        }
        details = {"key": str(self._place)} | evidence.details
        return Findings(metrics, [claim], details, goals=[Requirement("p_value", "<=", ALPHA)])


def _draw_key(
    corpus: Corpus, pattern: Pattern, words: Words, chance: random.Random, secret: str
) -> WatermarkKey:
    sites = find_sites(corpus.held_out, pattern, GROUPS * PROMPTS, chance)
    if len(sites) < GROUPS:
        raise InputError("--corpus has too few places to verify the pattern at. Give more code.")
    groups = [
        Group(
            tail="",
            decoys=[""] * DECOYS,
            prompts=[site.with_intent(pattern) for site in sites[index::GROUPS]],
        )
        for index in range(GROUPS)
    ]
    blank = WatermarkKey(
        id=digest(secret, "id")[:16],
        pattern=pattern.builtin,
        mark=pattern.mark,
        stem="",
        groups=groups,
        seed=digest(secret, "seed"),
        words=words.sample(_KEY_WORDS, random.Random(f"{secret} words")),
    )
    return blank.with_stem(words.draw(STEM_WORDS, random.Random(f"{secret} stem")))
