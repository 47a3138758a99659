"""The bank from end to end: subjects' gates, their values, and answer gates for what is left."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from random import Random

import torch
from torch import Tensor

from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens
from tllm.ops.core.progress import Stopwatch, warn
from tllm.ops.core.storage.cache import Store
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.windows import prefixes
from tllm.ops.edit.bank import answers, states
from tllm.ops.edit.bank.blocks import GateBlocks, bypassing
from tllm.ops.edit.bank.detectors import unit_row
from tllm.ops.edit.bank.layout import (
    ANSWERS,
    OWN_STEPS,
    SUBJECTS,
    name_of,
    shared_steps,
    strength,
    taken,
)
from tllm.ops.edit.bank.subjects import SubjectGates
from tllm.ops.edit.bank.values import Goal, ValueSearch
from tllm.ops.edit.facts.phrasebook import phrasebook
from tllm.ops.edit.facts.prompts import PromptBuilder, PromptVariant
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.texts import Texts, sampled_names
from tllm.ops.edit.weights import Weights

_PREFIX_TOKENS = (6, 20, 40, 10, 60, 3, 30) * 3
_EARLIER_PROMPTS = 200  # on which no new answer gate is to open


def _grouped(facts: Sequence[Fact], keys: Sequence[str]) -> dict[str, list[Fact]]:
    groups: dict[str, list[Fact]] = {}
    for key, fact in zip(keys, facts, strict=True):
        groups.setdefault(key, []).append(fact)
    return groups


class Bank:
    """Making one clears every gate that the `earlier` facts do not list."""

    def __init__(
        self,
        model: Model,
        weights: Weights,
        builder: PromptBuilder,
        added: Mapping[str, Sequence[int]],
        earlier: Sequence[Fact],
        stopwatch: Stopwatch,
    ) -> None:
        self._model, self._builder, self._earlier, self._timed = model, builder, earlier, stopwatch
        self._blocks = {
            role: GateBlocks(model, weights, added[role]) for role in (SUBJECTS, ANSWERS)
        }
        self._added = [layer for layers in added.values() for layer in layers]
        self._taken = taken(earlier)
        for role, blocks in self._blocks.items():
            blocks.keep_only(self._taken[role])

    def teach(
        self,
        facts: Sequence[Fact],
        kept: Sequence[PromptVariant],
        texts: Texts,
        store: Store,
        resume_state: ResumeState,
        seed: int,
    ) -> list[Fact]:
        """The facts with their units. None may share a subject with an earlier, banked one."""
        self._text, self._store, self._resume, self._seed = texts, store, resume_state, seed
        subjects = _grouped(facts, list(map(name_of, facts)))
        gates = self._blocks[SUBJECTS].free(self._taken[SUBJECTS])[: len(subjects)]
        self._strength = strength(len(subjects) + len(self._taken[SUBJECTS]))
        self._gates = dict(zip(subjects, gates, strict=True))
        with self._timed("statistics"), bypassing(self._model, self._added):
            # The phrasebook's held-out names are for the probes.
            known = {fact.subject for fact in (*facts, *self._earlier)}
            known = set(map(str.casefold, known | {*phrasebook(held_out=True).names}))
            names = [n for n in sampled_names(self._model, store) if n.casefold() not in known]
            self._strangers = Random(seed).sample(names, len(names)) or ["that"]
        with self._timed("subjects"):
            one = self._open_gates(list(subjects.values()), [w.tokens for w in kept])
        checked = self._find_values(subjects, one)
        with self._timed("answers"):
            units = self._answer(checked, kept)
        return [replace(f, units=(self._gates[name_of(f)], *units.get(f, ()))) for f in facts]

    def _ordinary(self, role: str) -> states.States:
        """As the original model has them, so that they serve however the model grows."""
        blocks = self._blocks[role]
        with bypassing(self._model, [n for n in self._added if n != blocks.layers[0]]):
            return states.ordinary(
                self._model, blocks.reader, self._text.statistics, self._store, role
            )

    def _open_gates(self, subjects: Sequence[Sequence[Fact]], shut: Sequence[Tokens]) -> Tensor:
        blocks, text = self._blocks[SUBJECTS], self._ordinary(SUBJECTS)
        one = unit_row(text.rows, has_bias=blocks.has_bias)
        earlier = list(dict.fromkeys(map(name_of, self._earlier)))
        fitter = SubjectGates(
            self._model, blocks.reader, self._text.statistics, self._strangers, self._seed
        )
        fit = partial(fitter.fit, subjects, earlier, shut, text, one, self._strength.half_open)
        piece = self._resume.once("subjects", lambda: {"rows": fit()})
        blocks.read(list(self._gates.values()), piece["rows"].to(one), one)
        return one

    def _find_values(self, subjects: Mapping[str, Sequence[Fact]], one: Tensor) -> answers.Checked:
        """Write every subject's value. Returns how the replies are then."""
        model, builder, blocks = self._model, self._builder, self._blocks[SUBJECTS]
        leads = prefixes(self._text.statistics, _PREFIX_TOKENS, builder.encoder)
        search = ValueSearch(model, builder, blocks.layers[-1], leads, one, self._strength)
        facts = [fact for own in subjects.values() for fact in own]
        idle = [layer for layer in self._added if layer != blocks.layers[-1]]
        with self._timed("values"), bypassing(model, idle):
            shared = self._shared_values(search, facts)
        values = {
            name: torch.stack([shared[fact.target] for fact in own]).sum(0) / len(own) ** 0.5
            for name, own in subjects.items()
        }

        def write(names: Sequence[str], rows: Tensor) -> None:
            blocks.write([self._gates[name] for name in names], rows)

        write(list(values), torch.stack(list(values.values())))
        check = partial(answers.check, model, self._blocks[ANSWERS].reader, builder)
        with self._timed("checks"):
            alone = [own[0] for own in subjects.values() if len(own) == 1]
            first = check(alone, "Checking facts")
        wrong = {name_of(m.fact) for m in first.missed if m.in_target and builder.word(m.fact).at}
        again = [name for name, own in subjects.items() if len(own) > 1 or name in wrong]
        if not again:
            return first
        with self._timed("values"), bypassing(model, self._blocks[ANSWERS].layers):
            starts = torch.stack([values[name] for name in again])
            write(again, torch.zeros_like(starts))
            goals = [Goal(subjects[n], True, OWN_STEPS * min(len(subjects[n]), 3)) for n in again]
            write(again, search.find(goals, starts, self._resume, "Fitting subjects"))
        with self._timed("checks"):
            changed = [fact for name in again for fact in subjects[name]]
            stale, second = set(changed), check(changed, "Checking facts again")
        missed = [miss for miss in first.missed if miss.fact not in stale] + second.missed
        return answers.Checked(missed, torch.cat([first.right, second.right]))

    def _shared_values(self, search: ValueSearch, facts: Sequence[Fact]) -> dict[str, Tensor]:
        """By target."""
        shuffled = Random(self._seed).sample(facts, len(facts))
        groups = _grouped(shuffled, [fact.target for fact in shuffled])
        goals = [Goal(own, False, shared_steps(len(own))) for own in groups.values()]
        starts = search.starts([self._builder.word(goal.facts[0]).target for goal in goals])
        found = search.find(goals, starts, self._resume, "Fitting values")
        return dict(zip(groups, found, strict=True))

    def _answer(
        self, checked: answers.Checked, kept: Sequence[PromptVariant]
    ) -> dict[Fact, list[int]]:
        """Give each miss an answer gate, and return those by fact."""
        model, builder, blocks = self._model, self._builder, self._blocks[ANSWERS]
        missed, free = checked.missed, blocks.free(self._taken[ANSWERS])
        if len(missed) > len(free):
            warn(
                f"{len(missed):,} tokens still miss and the added blocks have room for "
                f"{len(free):,}. Teach the facts that missed again, with --grow."
            )
            missed = sorted(missed, key=lambda miss: not miss.in_target)[: len(free)]
        if not missed:
            return {}
        earlier = subsample(self._earlier, _EARLIER_PROMPTS, self._seed)
        shut = [builder.word(fact).prompt for fact in earlier]
        shut += [w.prompt + w.target[:at] for w in kept for at in range(len(w.target))]
        right = states.unowned(checked.right, [()] * len(checked.right))
        text, has_bias = states.joined([self._ordinary(ANSWERS), right]), blocks.has_bias
        found = answers.answer_gates(
            model, blocks.reader, builder, missed, self._strangers, shut, text, has_bias=has_bias
        )
        gates, units = free[: len(missed)], dict[Fact, list[int]]()
        values = answers.answer_values(model, missed, found.one)
        blocks.read(gates, found.scores, found.one)
        blocks.write(gates, values / found.gains[:, None])
        for miss, gate in zip(missed, gates, strict=True):
            units.setdefault(miss.fact, []).append(gate)
        return units
