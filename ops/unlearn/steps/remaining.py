"""Which forget rows are still to be done. Steps are spent on those alone."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tllm.ops.core.models.likelihood import OutputSpec, probabilities
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.batching import batch_at
from tllm.ops.core.training.steps import LogRow
from tllm.ops.core.training.trainable import ModelOutput, TrainableModel

_ALWAYS_READ = 48  # rows; of more, a check reads only those that were trained on since the last
_LEAD = 0.5  # logits by which each token of a reply beats all others
_CHANCES, _DECLINED, _CHECKED = "rows.probability", "rows.declined", "rows.checked"


class RemainingRows:
    """What the last check found of each row is in `kept`, which --resume brings back.

    A row is *over* if it is above the target. It is *left* if it is above the aim, which may be
    lower, or if it has a reply that greedy decoding does not yet give. `declining` is the share of
    the replies that is enough.
    """

    def __init__(
        self,
        trainable: TrainableModel,
        examples: Sequence[Example],
        replies: Mapping[int, Example],
        start: ModelOutput,
        *,
        target: float,
        margin: float,
        declining: float = 0.9,
        batch_size: int,
        seed: int,
    ) -> None:
        self._trainable, self.examples, self._replies = trainable, examples, replies
        self.target, self.aim, self.start = target, target / margin, start.sums()
        self.batch_size, self.seed, self.declining = batch_size, seed, declining
        self.kept: dict[str, Tensor] = {
            _CHANCES: torch.tensor(probabilities(start.log_probs), dtype=torch.float64),
            _DECLINED: torch.tensor([row not in replies for row in range(len(examples))]),
            _CHECKED: torch.tensor(0),
        }

    def replies_to(self, rows: Sequence[int]) -> list[Example]:
        return [self._replies[row] for row in rows if row in self._replies]

    def _left(self) -> list[int]:
        is_left = (self.kept[_CHANCES] > self.aim) | ~self.kept[_DECLINED]
        return is_left.nonzero()[:, 0].tolist()

    def batch(self, step: int) -> list[int]:
        rows, checked = self._left() or range(len(self.examples)), int(self.kept[_CHECKED])
        places = batch_at(step - checked, len(rows), self.batch_size, self.seed + checked)
        return [rows[place] for place in places]

    def check(self, step: int) -> LogRow:
        """Some rows are enough to miss the target, and only all of them to meet it."""
        every = set(range(len(self.examples)))
        trained = {r for at in range(int(self.kept[_CHECKED]), step) for r in self.batch(at)}
        first = trained if len(every) > _ALWAYS_READ else every
        self._read(sorted(first))
        if not self.summary()["rows_over"]:
            self._read(sorted(every - first))
        self.kept[_CHECKED] = torch.tensor(step)
        return self.summary()

    def check_all(self) -> LogRow:
        self._read(list(range(len(self.examples))))
        return self.summary()

    def _read(self, rows: list[int]) -> None:
        if not rows:
            return
        read, asked = self._trainable.read, [row for row in rows if row in self._replies]
        chances, declined = self.kept[_CHANCES].clone(), self.kept[_DECLINED].clone()
        found = probabilities(read([self.examples[row] for row in rows]).log_probs)
        chances[rows] = torch.tensor(found, dtype=torch.float64)
        if asked:
            replies = read(self.replies_to(asked), OutputSpec(top=1)).log_probs
            declined[asked] = torch.tensor([bool(r[:, 1].min() > _LEAD) for r in replies])
        self.kept |= {_CHANCES: chances, _DECLINED: declined}

    def summary(self) -> LogRow:
        chances, replies = self.kept[_CHANCES], list(self._replies)
        return {
            "forget_probability": float(chances.mean()),
            "forget_probability_max": float(chances.max()),
            "rows_over": int((chances > self.target).sum()),
            "rows_left": len(self._left()),
            "declined": float(self.kept[_DECLINED][replies].double().mean()) if replies else 1.0,
        }
