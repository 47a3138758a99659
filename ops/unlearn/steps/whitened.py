"""One step along a whitened gradient, as `kfac` and `repselect` take it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import median

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from tllm.ops.core.models.likelihood import OutputSpec
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel, Vector
from tllm.ops.unlearn.steps.holding import Held, held_gradient
from tllm.ops.unlearn.steps.stopping import REPAIRING, EarlyStopping
from tllm.ops.unlearn.steps.whitening import Whitener, log_odds

_DEPTH = 4.5  # times -log(aim): no token is pushed to log-odds further below 0
_PACE = 3  # what a step takes off the loss, to first order, for each token of its rows
_PAST = 0.6  # of the aim; a row is pushed this far, so that later steps do not bring it back
_OPENING = 3  # times that a reply's first token counts, since the rest follow from it
_ECHO = 0.01
_COMMON = 0.015  # a token in this share of the retained rows is pushed half as hard as a rare one
_GROWTH = 4  # times the median step size, which no step exceeds
_USUAL = "usual_lr"


class Rarity:
    """Facts lie in the tokens that retained text seldom has. The others are only phrasing.

    Without `echoes`, nor does a token count that repeats the prompt. A row about a subject would
    otherwise be met by garbling the name, with the fact left in place.
    """

    def __init__(self, retained: Iterable[Example], *, echoes: bool = True) -> None:
        self._echoes = echoes
        rows = [set(example.labels) for example in retained]
        self._counts = Counter(token for row in rows for token in row)
        self._common = max(_COMMON * len(rows), 1)

    def weights(self, example: Example) -> Tensor:
        found = torch.tensor([1 / (self._common + self._counts[t]) for t in example.labels])
        if not self._echoes:
            prompt = set(example.tokens[: example.scored[0]])
            found[[token in prompt for token in example.labels]] *= _ECHO
        return found / found.max()


class WhitenedStep(TrainStep):
    """Lowers the log-odds of each forget token, and raises those of each reply's."""

    def __init__(
        self,
        trainable: TrainableModel,
        watch: EarlyStopping,
        whiteners: Mapping[str, Whitener],
        held: Sequence[Held],
        rarity: Rarity,
        adversary: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        super().__init__(trainable)
        self._watch, self._held, self._rarity, self._adversary = watch, held, rarity, adversary
        self._whiteners = [whiteners[name.removesuffix(".weight")] for name in trainable.tuned()]
        self.kept, self.descent = watch.kept, self._descent

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        parts, row = [], LogRow()
        if not self.kept.get(REPAIRING):
            row["forget_loss"], row["forget_tokens"], forgetting = self._forgetting(step)
            parts.append(forgetting)
        if self._held and step:  # at the start, its gradient is rounding noise
            row["retain_loss"], holding = held_gradient(self.trainable, self._held, step)
            parts.append(holding)
        gradient, *others = parts or [list(map(torch.zeros_like, self.trainable.weights))]
        for other in others:
            torch._foreach_add_(gradient, other)
        return gradient, row | {"loss": row.get("forget_loss", 0) + row.get("retain_loss", 0)}

    def _forgetting(self, step: int) -> tuple[float, int, Vector]:
        rows = self._watch.rows
        forget = [rows.examples[row] for row in rows.batch(step)]
        batch = [*forget, *rows.replies_to(rows.batch(step))]

        depth, own = -_DEPTH * math.log(min(max(rows.aim, 1e-4), 0.5)), len(forget)
        is_declined = [bool(rows.replies_to([row])) for row in rows.batch(step)]

        def row_loss(at: int, now: Tensor) -> Tensor:
            odds = log_odds(now, torch.tensor(batch[at].labels, device=now.device))
            if at >= own:
                return softplus(-odds).sum() + (_OPENING - 1) * softplus(-odds[0])
            weights = self._rarity.weights(batch[at]).to(odds)
            # The reply displaces the first token. To push that as well would silence neighbours.
            weights[0] *= not is_declined[at] or len(weights) == 1
            # Once its rare tokens are down, a row that is still left falls back on the others.
            weights /= (weights * (odds.detach() + depth).sigmoid()).max().clamp(min=0.02)
            is_left = logsigmoid(odds).mean().exp() > _PAST * rows.aim
            return (weights * softplus(odds + depth)).sum() * is_left

        def loss(reading: ModelOutput) -> Tensor:
            return torch.stack(list(map(row_loss, reading.rows, reading.log_probs))).sum()

        with self._adversary():
            value, gradient = self.trainable.gradient(batch, loss, OutputSpec(whole=True))
        return value, sum(len(example.scored) for example in forget), gradient

    def _descent(self, gradient: Vector, row: LogRow) -> Vector:
        """Polyak's step size, which needs no learning rate for each model."""
        is_transposed = self.trainable.model.architecture.transposed
        whitened = [
            whiten(part.T).T.contiguous() if is_transposed else whiten(part)
            for whiten, part in zip(self._whiteners, gradient, strict=True)
        ]
        slope, fall = float(self.trainable.dots(gradient, whitened).sum()), row["loss"] / 2
        fall = min(fall, _PACE * row.get("forget_tokens", fall))
        size = max(fall, 0) / slope if slope > 0 else 0.0
        row["lr"] = min(size, _GROWTH * float(self.kept.get(_USUAL, size)))
        torch._foreach_mul_(whitened, row["lr"])
        return whitened

    def review(self, log: Sequence[LogRow]) -> LogRow:
        if sizes := [row["lr"] for row in log[:32] if row["lr"]]:
            self.kept[_USUAL] = torch.tensor(median(sizes), dtype=torch.float64)
        return self._watch.review(log)
