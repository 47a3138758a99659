"""What a subject's gate adds to the state, found with the model frozen.

A value says "the answer is this target", and little about whose it is. So all subjects with one
target share a search, and only a subject that then misses needs its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.models.forward import Replay, shifting, trace
from tllm.ops.core.models.model import Model
from tllm.ops.core.models.packing import Tokens, pack
from tllm.ops.core.progress import Advance, progress
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.edit.bank.layout import Strength
from tllm.ops.edit.facts.prompts import PromptBuilder, PromptVariant
from tllm.ops.edit.facts.records import Fact
from tllm.ops.edit.facts.rewriting import reframed
from tllm.ops.edit.locate.searches import log_odds_against
from tllm.ops.edit.placement import by_device

_START = 0.3  # a value's length, as a share of the state's
_MOMENTUM, _MEMORY = 0.6, 0.9
_MARGIN, _UNLIKELY = 1.0, 2.0  # log odds: for the target, and against it where it is not asked
_VIEWS = 8  # kept at a time, and each used twice
_MORE_STEPS = 3  # times as many as planned, for a value that still misses
_ROWS = (28, 96)  # searched together
_FEW = 4  # with fewer facts than this, a value is also fitted on their key words in other frames
# What follows an answer, and what else follows a subject. The value must sway neither.
_ENDS = (",", ". The", ", and", ". It", ",", ". In", " and")
_TAILS = (
    *(" has always been", " and the other", " said that it", ", however, did", " is one of"),
    *("'s new", " is very", " will be", "; see also the", " was not", " had a"),
)


@dataclass(frozen=True)
class Goal:
    """Facts that one value must serve: all at once if they are `joint`, or else in turn."""

    facts: Sequence[Fact]
    joint: bool
    steps: int


@dataclass(frozen=True)
class _Row:
    goal: int
    variant: PromptVariant
    said: list[int]  # the prompt, the target and a little more
    aside: list[int]  # the prompt up to the subject, and other words


class _View:
    """A wording or more for each goal. Only the tokens from the subject on are run again."""

    def __init__(self, model: Model, rows: Sequence[_Row], layer: int) -> None:
        self._model, self._rows, self._layer = model, rows, layer
        sequences = [row.said for row in rows] + [row.aside for row in rows]
        tree = pack(sequences, [(row.variant.at, row.goal) for row in rows] * 2)
        self._replay, self._paths = Replay(model, tree, layer), tree.paths
        self._taught = [
            path[len(row.variant.prompt) - 1 : len(row.variant.tokens)]
            for row, path in zip(rows, tree.paths, strict=False)
        ]
        taught, self._calm = {node for own in self._taught for node in own}, []
        for row, said, aside in zip(rows, tree.paths, tree.paths[len(rows) :], strict=False):
            nodes = [said[row.variant.at], *said[len(row.variant.tokens) :][:2], aside[-1]]
            self._calm.append([node for node in dict.fromkeys(nodes) if node not in taught])
        calm = sorted({node for own in self._calm for node in own})
        self._places = {node: place for place, node in enumerate(calm)}
        with torch.no_grad():
            self._unswayed = model.logits(self._replay.final[calm]).log_softmax(1)

    def loss(
        self, values: Tensor, live: Sequence[bool], calm_weight: float
    ) -> tuple[Tensor, set[int]]:
        """Summed over the `live` goals, and those of them that miss a target token."""
        model, count = self._model, len(self._rows)
        rows = {i: row for i, row in enumerate(self._rows) if live[row.goal]}
        paths = [(self._paths[i + k], row) for i, row in rows.items() for k in (0, count)]
        nodes = list(dict.fromkeys(n for path, row in paths for n in path[row.variant.at :]))
        place = {node: index for index, node in enumerate(nodes)}
        gates = {place[path[row.variant.at]]: row.goal for path, row in paths}
        shifts = values.new_zeros(len(nodes), values.shape[1])
        shifts[list(gates)] = values[list(gates.values())]
        with shifting(model, {self._layer: shifts}):
            final = self._replay(torch.tensor(nodes))
        taught = [node for i in rows for node in self._taught[i]]
        calm = [(node, row.variant.target[0]) for i, row in rows.items() for node in self._calm[i]]
        scored = [place[node] for node in taught] + [place[node] for node, _ in calm]
        logits, others = model.logits(final[scored]).split([len(taught), len(calm)])
        labels = torch.tensor([token for row in rows.values() for token in row.variant.target])
        against = log_odds_against(logits, labels)
        unswayed = self._unswayed[[self._places[node] for node, _ in calm]]
        drift = nn.functional.kl_div(
            others.log_softmax(1), unswayed, log_target=True, reduction="sum"
        )
        # The divergence alone would allow a target that the model was about to repeat anyway.
        unasked = log_odds_against(others, torch.tensor([t for _, t in calm], dtype=torch.long))
        drift = drift + nn.functional.softplus(_UNLIKELY - unasked).sum()
        owners = [row.goal for row in rows.values() for _ in row.variant.target]
        wrong = (logits.argmax(1).cpu() != labels).tolist()
        loss = nn.functional.softplus(against + _MARGIN).sum() + calm_weight * drift
        return loss, {goal for goal, missed in zip(owners, wrong, strict=True) if missed}


class ValueSearch:
    """Values are added at the output of `layer`."""

    def __init__(
        self,
        model: Model,
        builder: PromptBuilder,
        layer: int,
        prefixes: Sequence[str],
        one: Tensor,
        strength: Strength,
    ) -> None:
        self._model, self._builder, self._layer, self._prefixes = model, builder, layer, prefixes
        sample = builder.encoder.plain(max(prefixes, key=len)).ids[: builder.context]
        states = trace(model, pack([sample]), [layer], projections=False).states[layer]
        self._size = states.float().norm(dim=1).median().item()
        self._one, self._strength = one[:-1], strength

    def starts(self, targets: Sequence[Tokens]) -> Tensor:
        """Attention copies a token's own embedding well, so that is where a search begins."""
        table = self._model.net.get_output_embeddings().weight.data
        if table.shape[1] != self._model.architecture.width:
            return self._one.new_zeros(len(targets), len(self._one))
        rows = table[[target[0] for target in targets]].float() - table.mean(0).float()
        return nn.functional.normalize(rows, dim=1).to(self._one).mul(_START * self._size)

    def find(
        self, goals: Sequence[Goal], starts: Tensor, resume_state: ResumeState, task: str
    ) -> Tensor:
        """[goals, d]. Those of like length and steps are searched together."""
        found, backoff = starts.clone(), Backoff()

        def search(batch: Sequence[int]) -> Tensor:
            return self._search([goals[i] for i in batch], starts[list(batch)], batch[0])

        def piece(batch: Sequence[int]) -> dict[str, Tensor]:
            return {"values": torch.cat(backoff(search, batch))}

        advance: Advance
        with progress(task, sum(goal.steps for goal in goals)) as advance:
            for batch in self._batches(goals):
                name = f"{task.lower().replace(' ', '-')}-{batch[0]}-{len(batch)}"
                found[batch] = resume_state.once(name, partial(piece, batch))["values"].to(found)
                advance(sum(goals[i].steps for i in batch))
        return found

    def _batches(self, goals: Sequence[Goal]) -> Iterator[list[int]]:
        batch, rows = list[int](), 0.0
        for index in sorted(range(len(goals)), key=lambda i: -goals[i].steps):
            facts = goals[index].facts[: None if goals[index].joint else 1]
            batch.append(index)
            rows += sum(1 + len(fact.target) / 40 for fact in facts)
            if rows >= by_device(self._model, *_ROWS):
                yield batch
                batch, rows = [], 0.0
        yield from [batch] * bool(batch)

    def _row(self, goal: int, fact: Fact, view: int, turn: int, few: bool) -> _Row:
        """Views take turns: the prompt, the prompt after other text, and for `few`, a frame."""
        builder, prefix = self._builder, self._prefixes[turn % len(self._prefixes)]
        if few and view % 4 >= 2 and (frames := reframed(fact)):
            framed = frames[(view // 4 * 2 + view) % len(frames)]
            fact = framed if builder.has_room(builder.finished(framed).tokens) else fact
        variant = builder.finished(fact, prefix * (view % 2))
        if variant.at == 0:  # every later token leans on the state there, so no gate opens at it
            variant = builder.finished(fact, prefix)
        # Alone, these could gain a leading space.
        end, tail = (builder.encoder.ids(f"a{x[turn % len(x)]}")[1:] for x in (_ENDS, _TAILS))
        said, aside = variant.prompt + variant.target + end, variant.prompt[: variant.at + 1] + tail
        return _Row(goal, variant, said[: builder.context], aside[: builder.context])

    def _view(self, goals: Sequence[Goal], view: int, offset: int) -> _View:
        rows = []
        for index, goal in enumerate(goals):
            count = len(goal.facts)
            # Each fact is seen bare and after other text before it is seen again.
            facts = goal.facts if goal.joint else [goal.facts[(view + view // count) % count]]
            few = count < _FEW and not goal.joint
            rows += [self._row(index, fact, view, view + offset, few) for fact in facts]
        return _View(self._model, rows, self._layer)

    def _search(self, goals: Sequence[Goal], start: Tensor, offset: int) -> Tensor:
        values = self._held(start / self._size)
        velocity, power = torch.zeros_like(values), torch.zeros_like(values)
        planned = torch.tensor([float(goal.steps) for goal in goals]).to(values)[:, None]
        # A value that starts long is near its goal already.
        stride = self._strength.stride * (1 - 0.5 * (values.norm(dim=1, keepdim=True) > 2 * _START))
        most, live, views = goals[0].steps, [True] * len(goals), dict[int, _View]()
        kept, last_miss = min(_VIEWS, max(most // 2, 1)), [0] * len(goals)
        for step in range(_MORE_STEPS * most):
            if step % (2 * kept) == 0 and step + kept < most:
                views, first = {}, step // 2
            if (number := first + step % kept) not in views:
                views[number] = self._view(goals, number, offset)
            variable = values.clone().requires_grad_()
            loss, missed = views[number].loss(variable * self._size, live, self._strength.calm)
            slope = nn.functional.normalize(torch.autograd.grad(loss, variable)[0], dim=1)
            velocity, power = _MOMENTUM * velocity + slope, _MEMORY * power + slope.square()
            direction = nn.functional.normalize(velocity / (power.sqrt() + 1e-6), dim=1)
            length = stride * (1 - 0.8 * step / planned).clamp(min=0.2)
            moving = torch.tensor(live, device=values.device)[:, None]
            values = self._held(values - length * direction * moving)
            for index, goal in enumerate(goals):
                last_miss[index] = step if index in missed else last_miss[index]
                # A shared value cannot suit every subject, and need not.
                insists = (goal.joint or len(goal.facts) == 1) and step - last_miss[index] < 2
                live[index] &= step + 1 < goal.steps * (_MORE_STEPS if insists else 1)
            if not any(live):
                break
        return values.mul(self._size)

    def _held(self, values: Tensor) -> Tensor:
        values = values * (self._strength.longest / values.norm(dim=1, keepdim=True)).clamp(max=1)
        return shutting(values, self._one)


def shutting(values: Tensor, one: Tensor) -> Tensor:
    """The nearest values [n, d], as shares of the state, that raise what `one` [d] reads.

    Where that stands in for a bias, a value that lowered it would open the gates of later blocks.
    """
    if not one.any():
        return values
    short = (len(one) ** -0.5 - values @ one).clamp(min=0)
    return values.addr(short, one / one.square().sum())
