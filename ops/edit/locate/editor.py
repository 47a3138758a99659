"""Locate-then-edit from end to end, on a model in memory: statistics, targets, write, finish."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from tllm.ops.core.models.model import Model
from tllm.ops.core.models.scoring import mean_loss, perplexity_ratio
from tllm.ops.core.progress import Stopwatch, log
from tllm.ops.core.storage.cache import Store
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.edit import statistics
from tllm.ops.edit.facts.phrasebook import phrasebook
from tllm.ops.edit.facts.prompts import PromptBuilder, PromptVariant, Subject
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.facts.rewriting import reframed
from tllm.ops.edit.locate.guards import most_at_risk
from tllm.ops.edit.locate.head import Head
from tllm.ops.edit.locate.refinement import Decoys, Demand, DriftAllowance, refinement_update
from tllm.ops.edit.locate.targets import TargetFinder
from tllm.ops.edit.locate.word_ends import with_word_ends
from tllm.ops.edit.locate.writing import write_shifts
from tllm.ops.edit.settings import MANY_FACTS, EditPlan
from tllm.ops.edit.statistics import Statistics
from tllm.ops.edit.texts import Texts, sampled_names
from tllm.ops.edit.weights import Weights

_DECOY_SHARE = 0.25  # of the covariance
_DECOY_WEIGHT = 0.15  # in refinement, of the other subjects together
_DECOYS = (600, 6000)  # at least and at most; two for each fact in between
# Refinement pays this much drift, shared between the facts, for a nat of odds on each.
_PRICE = 0.005
_FULL_PRICE_FACTS = 10  # with more, a small edit pays less, down to a tenth
_LOWEST_PRICE = 5e-6  # for a fact's own prompt, however many facts share the price
_MOST_REWORDED = 2500  # beyond this many facts, other wordings' share buys nothing
_FEW_CHANGES = 20  # up to here, one miss would fail the edit
_AMENDING_DECOYS = 200  # at least, where most facts are left alone
_MOST_ATTEMPTS = 5
_REFINEMENT_RATIO = (
    1.15  # the most that refinement may raise perplexity, unless the user sets a limit
)
# Shares of the user's limit, in nats. The rest is a margin for text other than the tuning text.
_SHIFTS_SHARE, _TOTAL_SHARE = 0.6, 0.8


@dataclass(frozen=True)
class Guarded:
    """What is right now and should stay so."""

    earlier: Sequence[Fact] = ()
    replies: Sequence[PromptVariant] = ()  # to the prompts of --keep


class Editor:
    """Call `measure`, `find_targets` and `write` in that order. Ranks share the first two."""

    def __init__(
        self,
        model: Model,
        builder: PromptBuilder,
        facts: Sequence[Fact],
        guarded: Guarded,
        plan: EditPlan,
        texts: Texts,
        seed: int,
        stopwatch: Stopwatch,
        withdrawn: Sequence[Fact] = (),
    ) -> None:
        """The model is to state `facts`, and to stop stating the `withdrawn` ones."""
        self._total = len(facts) + len(guarded.earlier) + len(withdrawn)
        self._withdrawn, self._names = withdrawn, {fact.subject for fact in guarded.earlier}
        if not plan.paper:
            guarded = replace(guarded, earlier=most_at_risk(guarded.earlier, [*facts, *withdrawn]))
        self._model, self._builder, self._texts, self._timed = model, builder, texts, stopwatch
        self._facts, self._guarded, self.plan = facts, guarded, plan
        self._random = random.Random(seed)
        self._prefixes = self._random.sample(texts.fitting_prefixes, len(texts.fitting_prefixes))
        finish = plan.finish_layer is not None
        self._subjects = builder.subjects(facts, self._prefixes, finish=finish)
        self._subjects += map(self._banned, withdrawn)
        edited = {fact.subject for fact in (*facts, *withdrawn)}
        others = [fact for fact in guarded.earlier if fact.subject not in edited]
        self._kept = builder.subjects(others, self._prefixes, finish=finish)
        self.target_operations = 0

    def _banned(self, fact: Fact) -> Subject:
        finish = self.plan.finish_layer is not None
        (subject,) = self._builder.subjects([fact], self._prefixes, finish=finish)
        return replace(subject, fitted=[self._builder.banned(fact, w) for w in subject.fitted])

    def _make_decoys(self, store: Store) -> list[list[int]]:
        """The facts' own wordings, about names that the model came up with."""
        facts = [*self._facts, *self._withdrawn, *self._guarded.earlier]
        # The phrasebook's held-out names are for the probes.
        taken = {*(fact.subject for fact in facts), *self._names, *phrasebook(held_out=True).names}
        taken = set(map(str.casefold, taken))
        names = [n for n in sampled_names(self._model, store) if n.casefold() not in taken]
        names = names or ["that"]
        least = _DECOYS[0] if len(facts) == self._total else _AMENDING_DECOYS
        count = min(max(2 * len(facts), min(least, len(names))), _DECOYS[1])
        self._random.shuffle(names)
        self._random.shuffle(facts)
        prompts = [facts[i % len(facts)].about(names[i % len(names)]).prompt for i in range(count)]
        asked = [self._builder.ask(prompt) for prompt in prompts]
        asked += [variant.tokens for variant in self._guarded.replies]
        return [tokens[-self._model.architecture.context :] for tokens in asked]

    def measure(self, store: Store, idle: Mapping[int, Sequence[int]]) -> bool:
        """Collect statistics. Returns whether those of ordinary text came from the cache.

        `idle` units were freed for gates, so what the cache says of them no longer holds.
        """
        model, plan, text = self._model, self.plan, self._texts.statistics
        layers = plan.written_layers
        whitened = [n for n in layers if not plan.paper or n == plan.finish_layer]
        sample = statistics.fisher_sample(text, model.architecture.width)
        with self._timed("statistics"):
            wanted = plan.finish_layer is not None or not plan.paper
            self._decoy_prompts = self._make_decoys(store) if wanted else []
            covariance, hit = statistics.cached(statistics.covariances, model, text, layers, store)
            whitener, hit_too = statistics.cached(
                statistics.whiteners, model, sample, whitened, store
            )
        with self._timed("decoys"):
            if not plan.paper:
                prompts, task = self._decoy_prompts, "Other subjects"
                for layer, own in statistics.each_covariance(model, prompts, layers, task):
                    covariance[layer] = covariance[layer].lerp(
                        own.to(covariance[layer]), _DECOY_SHARE
                    )
            for layer in idle.keys() & covariance.keys():
                covariance[layer][list(idle[layer])] = 0
                covariance[layer][:, list(idle[layer])] = 0
            ridged = {layer: statistics.with_ridge(covariance.pop(layer)) for layer in layers}
            self._statistics = Statistics(ridged, whitener)
        return hit and hit_too

    def find_targets(self, resume_state: ResumeState) -> None:
        with self._timed("targets"):
            finder = TargetFinder(self._model, self._subjects, self.plan, self._statistics)
            self._shifts = finder.find(resume_state)
            self.target_operations = finder.operations

    def write(self, weights: Weights, resume_state: ResumeState, max_ratio: float | None) -> None:
        """Change the weights, keeping within `max_ratio` on the tuning text."""
        layer, decoys = self.plan.finish_layer, None
        if layer is not None:
            with self._timed("decoys"):
                prompts = self._decoy_prompts + self._sequels()
                before = Head(self._model).features(
                    prompts, [1] * len(prompts), "Reading other subjects", keyed=False
                )
                weight = _DECOY_WEIGHT / len(self._decoy_prompts)
                decoys = Decoys(prompts, before, weight)
        if max_ratio is None:
            self._write_shifts(weights, resume_state)
            room = math.log(_REFINEMENT_RATIO)
        else:
            limit = math.log(max_ratio)
            share = _TOTAL_SHARE if layer is None else _SHIFTS_SHARE
            room = _TOTAL_SHARE * limit - self._write_within(weights, resume_state, share * limit)
        if layer is None or decoys is None or room <= 0:
            return

        demands, layers = self._demands(), (*self.plan.drafting_layers, layer)

        def finish(layer: int) -> dict[str, Tensor]:
            # Harm grows with the square of a change, so thirds in three layers do less than one.
            share = 1 / len(layers[layers.index(layer) :])
            allowance = DriftAllowance(self._texts.tuning, room / len(layers) / share**2)
            statistics = self._statistics
            update = refinement_update(self._model, demands, decoys, statistics, allowance, layer)
            return {"update": share * update}

        with self._timed("finish"):
            for layer in layers:
                piece = resume_state.once(f"finish-{layer}-{max_ratio}", partial(finish, layer))
                weights.add(layer, piece["update"])

    @property
    def _ends_words(self) -> bool:
        """Word ends are surer than sequels, but every further token costs perplexity."""
        return self._total < MANY_FACTS or 0 < len(self._facts) < min(_FEW_CHANGES, self._total)

    def _sequels(self) -> list[list[int]]:
        """Statements with their targets. Left alone, many go on to say the target again."""
        facts = [*(() if self._ends_words else self._facts), *self._guarded.earlier]
        comma = self._builder.encoder.ids("a,")[-1:]  # alone, it could gain a leading space
        context = self._model.architecture.context
        said = [self._builder.word(fact) for fact in facts if not fact.chat]
        return [(w.prompt + w.target + end)[-context:] for w in said for end in ([], comma)]

    def _write_shifts(self, weights: Weights, resume_state: ResumeState) -> None:
        model, plan, measured = self._model, self.plan, self._statistics
        with self._timed("write"):
            write_shifts(
                model,
                weights,
                self._subjects,
                self._shifts,
                self._kept,
                plan,
                measured,
                resume_state,
            )

    def _write_within(self, weights: Weights, resume_state: ResumeState, nats: float) -> float:
        """Write ever more gently until the loss rises by at most `nats`. Returns the last rise."""
        with self._timed("budget"):
            baseline = mean_loss(self._model, self._texts.tuning)
        start = {name: weights.get(name) for name in map(weights.output, self.plan.layers)}
        for attempt in range(_MOST_ATTEMPTS):
            if attempt:
                for name, matrix in start.items():
                    weights.set(name, matrix)
                self.plan = replace(self.plan, covariance_weight=self.plan.covariance_weight * 4)
            self._write_shifts(weights, resume_state)
            with self._timed("budget"):
                rise = mean_loss(self._model, self._texts.tuning) - baseline
            weight, ratio = self.plan.covariance_weight, perplexity_ratio(0, rise)
            log.info(f"Covariance weight {weight:g}: perplexity ratio {ratio:.3f}.")
            if rise <= nats:
                break
        return rise

    def _demands(self) -> list[Demand]:
        builder, total, few = self._builder, self._total, self._total < MANY_FACTS
        price, share = _PRICE / total, 1 / 2
        if few:  # each has more wordings and tokens, and all cost perplexity
            price, share = price * min(1, max(_FULL_PRICE_FACTS / total, 0.1)), 1 / 5
        own_price, by_length = max(price, _LOWEST_PRICE), sorted(self._prefixes, key=len)
        half = len(by_length) // 2

        def others(index: int, fact: Fact) -> list[PromptVariant]:
            if total > _MOST_REWORDED:
                return []
            # A shorter prefix and a longer. Runs of facts share them, to share their cost.
            found = [builder.finished(fact, text) for text in by_length[index // 16 % half :: half]]
            found += builder.other_form(fact)
            # With many facts, other frames cost more than they bring.
            return found + [builder.finished(other) for other in reframed(fact) * few]

        demands = [Demand(w, own_price, insisted=True) for w in self._guarded.replies]
        own = list(map(builder.finished, self._facts))
        ended = with_word_ends(self._model, own) if self._ends_words else own
        for index, fact in enumerate(self._facts):
            demands.append(Demand((own if fact.chat else ended)[index], own_price, insisted=True))
            demands += [Demand(w, price * share, insisted=False) for w in others(index, fact)]
        for index, fact in enumerate(self._withdrawn):
            wordings = [builder.word(fact, text) for text in ("", *by_length[index % half :: half])]
            demands += [Demand(builder.banned(fact, w), own_price, insisted=True) for w in wordings]
        earlier = map(builder.finished, self._guarded.earlier)
        return demands + [Demand(w, own_price, insisted=True, held=True) for w in earlier]
