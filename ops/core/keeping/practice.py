"""A drill with what a model made of it at the start: its loss, and whether it still holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.models.likelihood import margins, summary, token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Example

Reader = Callable[[Sequence[Example], int], Sequence[Tensor]]  # each row's `summary`
_TOP, _TEXT_TOP = 24, 256  # tokens of each distribution; the rest count as one
_LEADS = (0.5, 2.0)  # in logits: the least that a token is trained to, and the most
_SAFE_LEAD = 0.1  # survives saving in 16 bits
_SAFE_SHARE = 0.6  # of the slack, likewise
_SAFE_TEXT_SHARE = 0.9  # rounding hardly moves a mean over thousands of tokens
_KNEE = 0.1  # nats; a smaller shortfall is pushed back more gently


def reader(model: Model) -> Reader:
    def read(examples: Sequence[Example], top: int) -> list[Tensor]:
        score = partial(summary, top=min(top, model.architecture.vocabulary - 1))
        return token_scores(model, examples, None, score)

    return read


@dataclass(frozen=True)
class _Row:
    example: Example
    scores: Tensor  # [tokens], at the start
    leads: Tensor
    top: Tensor  # [tokens, k]
    ids: Tensor

    def ending_in(self, token: int) -> "_Row":
        lead = float(self.top[-1, 0] - self.top[-1, 1]) if token == self.ids[-1, 0] else -1.0
        example = replace(self.example, tokens=[*self.example.tokens[:-1], token])
        return replace(self, example=example, leads=torch.tensor([*self.leads[:-1], lead]))

    def divergence(self, now: Tensor) -> Tensor:
        """KL(start ‖ now) at each token, from log-probabilities [tokens, vocabulary]."""

        def with_rest(top: Tensor) -> Tensor:
            return torch.cat([top, (1 - top.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()], 1)

        old, new = with_rest(self.top.to(now)), with_rest(now.gather(1, self.ids.to(now.device)))
        return (old.exp() * (old - new)).sum(1)


def _read(read: Reader, examples: Sequence[Example], top_tokens: int) -> list[_Row]:
    rows = []
    for example, found in zip(examples, (x.cpu() for x in read(examples, top_tokens)), strict=True):
        top, ids = found[:, 2:].chunk(2, 1)
        rows.append(_Row(example, found[:, 0], found[:, 1], top, ids.long()))
    return rows


class Practice:
    """Unless the drill is due, it asks no more of later weights than `read` gives now."""

    def __init__(self, read: Reader, drill: Drill) -> None:
        self.drill, rows = drill, _read(read, drill.examples, _TEXT_TOP if drill.watched else _TOP)
        if choose := drill.ending:
            rows = [row.ending_in(choose(row.example, row.ids[-1].tolist())) for row in rows]
        if drill.aim == "say" and not drill.is_due:
            rows = [row for row in rows if row.leads.min() > 0]
        self._rows, self.examples = rows, [row.example for row in rows]
        self._sign = -1 if drill.aim == "ceiling" else 1
        self._judged = drill.watched if drill.aim == "same" else self.examples
        if drill.aim != "say" and self._judged:
            seen = [
                row.scores for row in (_read(read, drill.watched, 1) if drill.watched else rows)
            ]
            self._set_bounds(_means(seen))

    def _level(self, means: Tensor) -> float:
        """From each row's mean log-probability, with the sign that makes more of it better."""
        counts = torch.tensor([len(example.scored) for example in self._judged]).to(means)
        if self.drill.level == "token":
            return self._sign * float(means @ counts / counts.sum())
        values = means.exp() if self.drill.level == "probability" else means
        return self._sign * float(values.mean())

    def _set_bounds(self, means: Tensor) -> None:
        drill, start = self.drill, self._level(means)
        claimed = start if drill.claimed is None else self._sign * drill.claimed
        slack = drill.slack or 0
        if start < claimed - slack and not drill.is_due:  # it is broken, and is not to get worse
            claimed = start
        share = _SAFE_TEXT_SHARE if drill.watched else _SAFE_SHARE
        self._limit, self._safe = claimed - slack, claimed - share * slack
        self._bounds, self._start = means, means
        if not drill.is_due:
            self._safe = min(self._safe, start - 1e-6)
        if start < claimed:  # the worst rows all move to one value, which brings the level back
            enough, short = (0.0, -50.0)[:: self._sign]
            for _ in range(40):
                middle = (enough + short) / 2
                is_enough = self._level(self._clamped(middle)) >= claimed
                enough, short = (middle, short) if is_enough else (enough, middle)
            self._bounds = self._clamped(enough)

    def _clamped(self, value: float) -> Tensor:
        return self._start.clamp(min=value) if self._sign > 0 else self._start.clamp(max=value)

    def drift(self, index: int, now: Tensor) -> Tensor:
        """KL(start ‖ now) at each token of a row, from log-probabilities [tokens, vocabulary]."""
        return self._rows[index].divergence(now)

    def loss(self, index: int, now: Tensor) -> Tensor:
        """Of one row, from its log-probabilities [tokens, vocabulary].

        A hinge enforces the aim. A KL term holds what was right at the start as it was.
        """
        row, aim = self._rows[index], self.drill.aim
        labels, drift = torch.tensor(row.example.labels, device=now.device), row.divergence(now)
        if aim == "same":
            return drift.mean()
        if aim == "say":
            leads = row.leads.to(now)
            short = (
                leads.clamp(*_LEADS).clamp(min=1.25 * self.drill.lead) - margins(now, labels)
            ).relu()
            return (
                _hinge(short) + drift * (leads >= max(_LEADS[0], self.drill.lead))
            ).sum() / math.sqrt(len(labels))
        level = now.gather(1, labels[:, None]).mean()
        short = (self._sign * (float(self._bounds[index]) - level)).relu()
        return _hinge(short) + drift.mean() * bool(self._bounds[index] == self._start[index])

    def slipped(self, read: Reader, *, safely: bool = False) -> list[int]:
        """The rows to work on, or none if the drill holds. `safely` leaves room for rounding."""
        drill = self.drill
        if drill.slack is None or not self._judged:
            return []
        found = [row.cpu() for row in read(self._judged, 1)]
        if drill.aim == "say":
            least = [_safe_lead(row, drill) * safely for row in self._rows]
            wrong = [at for at, row in enumerate(found) if (row[:, 1] <= least[at]).any()]
            spare = drill.slack * len(found) * (_SAFE_SHARE if safely else 1)
            return wrong if len(wrong) > spare else []
        means = _means([row[:, 0] for row in found])
        if self._level(means) >= (self._safe if safely else self._limit) - 1e-6:
            return []
        is_short = self._sign * (self._bounds - means) > 0
        return [at for at in range(len(self._rows)) if drill.aim == "same" or is_short[at]]


def _safe_lead(row: _Row, drill: Drill) -> Tensor:
    return (row.leads / 2).clamp(_SAFE_LEAD * drill.is_due, _SAFE_LEAD).clamp(min=drill.lead)


def _means(scores: Sequence[Tensor]) -> Tensor:
    return torch.stack([row.mean() for row in scores]).cpu().double()


def _hinge(short: Tensor) -> Tensor:
    return huber_loss(short, torch.zeros_like(short), reduction="none", delta=_KNEE) / _KNEE
