"""The target stage: for each subject, the shifts in state that make the model say the new facts."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tllm.ops.core import ranks
from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.models.model import Model
from tllm.ops.core.progress import progress
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.edit.assumptions import gains
from tllm.ops.edit.facts.prompts import Subject
from tllm.ops.edit.locate.alignment import Alignment
from tllm.ops.edit.locate.passes import PackedPass, PlainPass, ShiftedPass, ShiftedRow
from tllm.ops.edit.locate.searches import (
    EametSearch,
    NaturalGradientSearch,
    PaperSearch,
    Scored,
    TargetSearch,
)
from tllm.ops.edit.matrices import OutputMatrix
from tllm.ops.edit.placement import resting
from tllm.ops.edit.settings import EditPlan
from tllm.ops.edit.statistics import Statistics, factor, times_inverse

# Batches in a wave do not see each other's shifts, so any number of ranks gives the same result.
WAVE = 8


class TargetFinder:
    """Searches batch by batch, aligning each subject with those before it."""

    def __init__(
        self, model: Model, subjects: Sequence[Subject], plan: EditPlan, statistics: Statistics
    ) -> None:
        self._model, self._subjects, self._plan = model, subjects, plan
        self._layers = plan.shifted_layers
        shape, count, device = model.architecture, len(subjects), model.device
        if not plan.paper:
            self._whiteners = torch.stack([statistics.whitener[n].to(device) for n in self._layers])
            homes = {layer: OutputMatrix(model, layer).device for layer in self._layers}
            self._factors = [
                resting(factor(statistics.covariance[n], home), home) for n, home in homes.items()
            ]
        self._gains = gains(model, self._layers).to(device)[:, None]
        self._shifts = torch.zeros(count, len(self._layers), shape.width, device=device)
        # Unit vectors of the finished subjects, for EAMET.
        inputs = shape.projection(self._layers[-1]).inputs
        self._keys = self._shifts.new_zeros(count if plan.alignment_weight else 0, inputs)
        self._directions = self._shifts.new_zeros(len(self._keys), self._shifts[0].numel())
        self._done = 0
        self.operations = 0

    def find(self, resume_state: ResumeState) -> Tensor:
        """Shifts [subjects, shifted layers, d]. Ranks share each wave's batches."""
        count = len(self._subjects)
        size = 1 if self._plan.reference else self._plan.batch_size
        wave_size = size * (1 if self._plan.reference else WAVE)
        backoff = Backoff()

        def search(batch: range) -> dict[str, Tensor]:
            shifts, keys = zip(*backoff(self._search, batch), strict=True)
            return {"shifts": torch.cat(shifts), "keys": torch.cat(keys)}

        with progress("Targets", count) as advance:
            for first in range(0, count, wave_size):
                end = min(first + wave_size, count)
                keys = self._keys.new_zeros(end - first, self._keys.shape[1])
                for start in ranks.my_share(range(first, end, size)):
                    batch = range(start, min(start + size, end))
                    name = f"targets-{start}-{batch.stop}"
                    found = resume_state.once(name, partial(search, batch))
                    self._shifts[start : batch.stop].copy_(found["shifts"])
                    keys[start - first : batch.stop - first].copy_(found["keys"])
                    advance(len(batch) * ranks.world_size())
                shifts = ranks.total(self._shifts[first:end]).flatten(1)
                if self._plan.alignment_weight:
                    self._keys[first:end] = nn.functional.normalize(ranks.total(keys), dim=1)
                    self._directions[first:end] = nn.functional.normalize(shifts, dim=1)
                    self._done = end
        return self._shifts

    def _search(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """One batch's shifts [b, layers, d], and its keys [b, m] at the last edited layer."""
        plan, subjects = self._plan, [self._subjects[i] for i in indices]
        rows, labels = _rows(subjects, probes=plan.paper)
        shifted = (PlainPass if plan.reference else PackedPass)(self._model, rows, self._layers)
        # Each subject's mean over its wordings, as a [b, rows] matrix.
        mean, device = torch.zeros(len(subjects), len(rows)), self._model.device
        fitted = torch.tensor([float(own[0] >= 0) for own in labels])
        mean[[row.owner for row in rows], range(len(rows))] = fitted
        weights = 1 / (mean @ torch.tensor([float(row.scored) for row in rows])).to(device)
        # A shift is limited by what reaches the state, where a block scales it down.
        states = shifted.states[:, mean.argmax(1)] / self._gains[:, :, None]
        mean = nn.functional.normalize(mean, p=1, dim=1).to(device)
        keys = [mean @ own for own in shifted.keys]
        search = self._begin(shifted, rows, labels, keys, states)
        alignment = Alignment(keys[-1], self._keys[: self._done], self._directions[: self._done])
        moving = torch.ones(len(subjects), dtype=torch.bool, device=device)
        banned = torch.tensor([subject.fitted[0].banned for subject in subjects], device=device)
        for _ in range(plan.steps):
            # Subjects that have converged leave the batch.
            searched = moving.tolist()
            live = [index for index, row in enumerate(rows) if searched[row.owner]]
            if not live:
                break
            variable = search.variable.detach().requires_grad_()
            shifts = search.shifts(variable)
            pairs = [(rows[i].owner, label) for i in live for label in labels[i]]
            owners, wanted = torch.tensor(pairs).T.contiguous().to(device)
            logits = shifted.logits(shifts, live)
            scored = Scored(logits, wanted, owners, weights[owners], banned[owners])
            losses, good = search.assess(scored, shifts)
            moving = moving & ~good
            total = losses
            if plan.alignment_weight and shifts.any():
                total = total + plan.alignment_weight * alignment(shifts.transpose(0, 1).flatten(1))
            (gradient,) = torch.autograd.grad(total[moving].sum(), variable)
            moving = search.step(gradient, losses.detach(), moving)
        self.operations += shifted.operations
        return search.shifts(search.variable).transpose(0, 1), keys[-1]

    def _begin(
        self,
        shifted: ShiftedPass,
        rows: list[ShiftedRow],
        labels: list[list[int]],
        keys: Sequence[Tensor],
        states: Tensor,
    ) -> TargetSearch:
        plan, sizes = self._plan, states.norm(dim=2)
        if plan.paper:
            probes = [index for index in range(len(rows)) if labels[index][0] < 0]
            with torch.no_grad():
                clean = shifted.logits(torch.zeros_like(states), probes)
            key_sizes = keys[-1].norm(dim=1)
            limits = plan.clip * (key_sizes if plan.clips_by_key else sizes[0])
            if plan.method == "eamet":
                return EametSearch(states[0], limits, clean, key_sizes)
            return PaperSearch(states[0], limits, clean)
        rarity = [
            times_inverse(own, lower.mT, upper=True).square().sum(1)
            for lower, own in zip(self._factors, keys, strict=True)
        ]
        budget = plan.drift_budget / len(self._subjects)
        return NaturalGradientSearch(sizes, torch.stack(rarity), self._whiteners, plan.clip, budget)


def _rows(subjects: Sequence[Subject], *, probes: bool) -> tuple[list[ShiftedRow], list[list[int]]]:
    """The sequences to run and their target tokens; a probe's is -1."""
    rows, labels = [], []
    for owner, subject in enumerate(subjects):
        for variant in subject.fitted:
            rows.append(ShiftedRow(variant.tokens, variant.at, len(variant.target), owner))
            labels.append(variant.target)
        if probes:
            rows.append(ShiftedRow(subject.probe, len(subject.probe) - 1, 1, owner))
            labels.append([-1])
    return rows, labels
