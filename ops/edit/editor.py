"""The method from end to end, on a model in memory: statistics, targets, write, finish."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tllm.ops.core.cache import Store
from tllm.ops.core.journal import Journal
from tllm.ops.core.model import Model
from tllm.ops.core.progress import Stopwatch, log
from tllm.ops.core.scoring import mean_loss
from tllm.ops.edit import statistics
from tllm.ops.edit.facts import Fact
from tllm.ops.edit.finishing import Decoys, Demand, Head, finishing_update
from tllm.ops.edit.settings import Plan
from tllm.ops.edit.statistics import Statistics
from tllm.ops.edit.targets import TargetFinder
from tllm.ops.edit.texts import Texts
from tllm.ops.edit.wordings import Phraser
from tllm.ops.edit.writing import Matrices, write_shifts

_DECOY_SHARE = 0.25  # of the covariance
_DECOYS = (600, 6000)  # at least and at most; two for each fact in between
# Finishing pays this much drift, shared between the facts, for a nat of odds on each.
_PRICE = 0.005
_LOWEST_PRICE = 5e-6  # for a fact's own prompt, however many facts share the price
_MOST_REWORDED = 2500  # beyond this many facts, other wordings' share buys nothing
_MOST_ATTEMPTS = 5


class Editor:
    """Call `measure`, `find_targets` and `write` in that order. Ranks share the first two."""

    def __init__(
        self,
        model: Model,
        phraser: Phraser,
        facts: Sequence[Fact],
        earlier: Sequence[Fact],
        plan: Plan,
        texts: Texts,
        seed: int,
        stopwatch: Stopwatch,
    ) -> None:
        """`earlier` facts hold now and should go on holding."""
        self._model, self._phraser, self._texts, self._timed = model, phraser, texts, stopwatch
        self._facts, self._earlier, self.plan = facts, earlier, plan
        self._random = random.Random(seed)
        self._prefixes = self._random.sample(texts.fitting_prefixes, len(texts.fitting_prefixes))
        finish = plan.finish_layer is not None
        self._subjects = phraser.subjects(facts, self._prefixes, finish=finish)
        edited = {fact.subject for fact in facts}
        others = [fact for fact in earlier if fact.subject not in edited]
        self._kept = phraser.subjects(others, self._prefixes, finish=finish)
        self._decoy_prompts = self._make_decoys() if finish or not plan.paper else []
        self.target_operations = 0

    def _make_decoys(self) -> list[list[int]]:
        """The facts' own wordings, about names that the model came up with."""
        facts = [*self._facts, *self._earlier]
        subjects = {fact.subject.casefold() for fact in facts}
        names = [name for name in self._texts.names if name.casefold() not in subjects] or ["that"]
        count = min(max(2 * len(facts), min(_DECOYS[0], len(names))), _DECOYS[1])
        self._random.shuffle(names)
        self._random.shuffle(facts)
        prompts = [facts[i % len(facts)].about(names[i % len(names)]).prompt for i in range(count)]
        return [
            self._phraser.ask(prompt)[-self._model.architecture.context :] for prompt in prompts
        ]

    def measure(self, store: Store) -> bool:
        """Collect statistics. Returns whether those of ordinary text came from the cache."""
        model, plan, text = self._model, self.plan, self._texts.statistics
        layers = plan.written_layers
        whitened = [n for n in layers if not plan.paper or n == plan.finish_layer]
        sample = statistics.fisher_sample(text, model.architecture.width)
        with self._timed("statistics"):
            covariance, hit = statistics.cached(statistics.covariances, model, text, layers, store)
            whitener, hit_too = statistics.cached(
                statistics.whiteners, model, sample, whitened, store
            )
        with self._timed("decoys"):
            if not plan.paper:
                of_decoys = statistics.covariances(
                    model, self._decoy_prompts, layers, "Other subjects"
                )
                covariance = {
                    n: covariance.pop(n).lerp(of_decoys.pop(n), _DECOY_SHARE) for n in layers
                }
            ridged = {layer: statistics.with_ridge(covariance.pop(layer)) for layer in layers}
            self._statistics = Statistics(ridged, whitener)
        return hit and hit_too

    def find_targets(self, journal: Journal) -> None:
        with self._timed("targets"):
            finder = TargetFinder(self._model, self._subjects, self.plan, self._statistics)
            self._shifts = finder.find(journal)
            self.target_operations = finder.operations

    def write(self, matrices: Matrices, journal: Journal, max_ratio: float | None) -> None:
        """Change the weights. Over `max_ratio` on the tuning text, start again more gently."""
        model, decoys = self._model, None
        if self.plan.finish_layer is not None:
            with self._timed("decoys"):
                prompts = self._decoy_prompts
                before = Head(model).features(
                    prompts, [1] * len(prompts), "Other subjects' answers"
                )
                decoys = Decoys(prompts, replace(before, keys=torch.empty(0)))
        if max_ratio is None:
            self._write_once(matrices, journal, decoys, 1)
            return
        with self._timed("budget"):
            baseline = mean_loss(model, self._texts.tuning)
        for attempt in range(_MOST_ATTEMPTS):
            if attempt:
                matrices.restore()
                self.plan = replace(self.plan, covariance_weight=self.plan.covariance_weight * 4)
            self._write_once(matrices, journal, decoys, 0.5**attempt)
            with self._timed("budget"):
                rise = mean_loss(model, self._texts.tuning) - baseline
            weight = self.plan.covariance_weight
            log.info(
                f"Covariance weight {weight:g}: perplexity ratio {math.exp(min(rise, 50)):.3f}."
            )
            if rise <= math.log(max_ratio):
                return

    def _write_once(
        self, matrices: Matrices, journal: Journal, decoys: Decoys | None, eagerness: float
    ) -> None:
        model, plan, measured = self._model, self.plan, self._statistics
        with self._timed("write"):
            write_shifts(
                model, matrices, self._subjects, self._shifts, self._kept, plan, measured, journal
            )
        if decoys is None or plan.finish_layer is None:
            return

        def finish() -> dict[str, Tensor]:
            return {"update": finishing_update(model, self._demands(eagerness), decoys, measured)}

        with self._timed("finish"):
            matrices.add(plan.finish_layer, journal.once(f"finish-{eagerness}", finish)["update"])

    def _demands(self, eagerness: float) -> list[Demand]:
        facts, phraser = [*self._facts, *self._earlier], self._phraser
        price = eagerness * _PRICE / len(facts)
        by_length = sorted(self._prefixes, key=len)
        half = len(by_length) // 2
        demands = []
        for index, fact in enumerate(facts):
            own_price = max(price, eagerness * _LOWEST_PRICE)
            demands.append(Demand(phraser.word(fact), own_price, insisted=eagerness == 1))
            if len(facts) <= _MOST_REWORDED:
                # A shorter prefix and a longer. Runs of facts share them, to share their cost.
                chosen = by_length[index // 16 % half :: half]
                others = [phraser.word(fact, text) for text in chosen] + phraser.other_form(fact)
                demands += [Demand(wording, price / 2, insisted=False) for wording in others]
        return demands
