"""When to stop: once enough is forgotten, and never with less retained than the user allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from tllm.ops.core.models.likelihood import loss_per_token, probabilities
from tllm.ops.core.models.scoring import perplexity_ratio
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.loop import DivergedError
from tllm.ops.core.training.steps import LogRow
from tllm.ops.core.training.trainable import TrainableModel, Vector
from tllm.ops.unlearn.settings import UnlearnSettings

REPAIRING = "repairing"  # its key among the kept weights
_SHORTEST_GAP = 2  # steps between two checks
_CLOSE = 0.9  # of the target; a check below this has overshot
_HALVINGS = 5


@dataclass(frozen=True)
class Monitored:
    """The examples that are scored during training, and their scores at the start."""

    forget: list[Example]
    reported: list[Example]  # all the forget rows that the result will be measured on
    retain: list[Example]
    text: list[Example]
    forget_probability: float
    retain_probability: float
    text_loss: float


class EarlyStopping:
    """Checks now and then, and keeps the weights that forgot most within the floor."""

    def __init__(
        self,
        trainable: TrainableModel,
        watched: Monitored,
        settings: UnlearnSettings,
        steps: int,
        target: float,
    ) -> None:
        self._trainable, self._watched, self._settings, self._steps = (
            trainable,
            watched,
            settings,
            steps,
        )
        self._start, self.target = self._stored(), target

    def review(self, log: Sequence[LogRow], kept: dict[str, Tensor]) -> LogRow:
        """A check's figures, if one is due. On stopping, the best weights are put in place."""
        step, checks = len(log), [row for row in log if "within_floor" in row]
        if step < min(self._next_check(checks), self._steps):
            return {}
        found = self._check()
        if found["forget_probability"] < _CLOSE * self.target:
            found = self._step_back(_in_order(kept) or self._start) or found
        checks.append({"step": step, **found})
        good = [check for check in checks if check["within_floor"]]
        best = min(good, key=lambda check: check["forget_probability"], default=None)
        stopped = self._reason(checks, best, step)
        if best is checks[-1] and not stopped:
            self._start = []  # never needed again
            kept.update({str(index): weight for index, weight in enumerate(self._stored())})
        if not stopped:
            # Here the target is met only if the floor is not, and more forgetting would not help.
            kept[REPAIRING] = torch.tensor(float(found["forget_probability"] <= self.target))
            return found
        if best is None:
            raise DivergedError(
                "Every check found retained quality below the floor, so nothing was saved. At the "
                f"last, retain_kept was {found['retain_kept']:.3g} and perplexity_ratio "
                f"{found['perplexity_ratio']:.3g}. "
                "Lower --lr, give more --retain data, or relax --retain-floor and "
                "--max-perplexity-ratio."
            )
        if best is not checks[-1]:
            self._trainable.assign(_in_order(kept))
        return found | {"stopped": stopped, "kept_step": best["step"]}

    def _stored(self) -> Vector:
        return [weight.to("cpu", copy=True) for weight in self._trainable.weights]

    def _step_back(self, anchor: Vector) -> LogRow | None:
        """Move towards `anchor` for as long as the target holds, and check there.

        If that check is below the floor, the move is undone.
        """
        trainable, reached = self._trainable, self._stored()

        def move(share: float) -> None:
            for weight, start, end in zip(trainable.weights, reached, anchor, strict=True):
                weight.copy_(start.lerp(end, share))

        enough, too_far = 0.0, 1.0
        for _ in range(_HALVINGS):
            move(middle := (enough + too_far) / 2)
            left = self._forget_probability()
            enough, too_far = (middle, too_far) if left <= self.target else (enough, middle)
        move(enough)
        found = self._check()
        if found["within_floor"]:
            return found | {"stepped_back": enough}
        trainable.assign(reached)
        return None

    def _next_check(self, checks: Sequence[LogRow]) -> int:
        """Sooner than usual if forgetting, at its present rate, will reach the target by then."""
        start = {"step": 0, "forget_probability": self._watched.forget_probability}
        *_, earlier, last = [start, start, *checks]
        then, now = (math.log(max(row["forget_probability"], 1e-30)) for row in (earlier, last))
        gap, left = self._settings.check_every, now - math.log(max(self.target, 1e-30))
        if left > 0 and then > now:
            needed = math.ceil(left / (then - now) * (last["step"] - earlier["step"]))
            gap = min(gap, max(needed, _SHORTEST_GAP))
        return int(last["step"] + gap)

    def _forget_probability(self) -> float:
        """A sample is enough to miss the target, and only all the rows to meet it."""
        watched, read = self._watched, self._trainable.read
        left = fmean(probabilities(read(watched.forget).log_probs))
        if left > self.target or len(watched.reported) == len(watched.forget):
            return left
        return fmean(probabilities(read(watched.reported).log_probs))

    def _check(self) -> LogRow:
        watched, settings = self._watched, self._settings
        retain, text = (
            self._trainable.read(examples).log_probs for examples in (watched.retain, watched.text)
        )
        kept = fmean(probabilities(retain)) / watched.retain_probability
        ratio = perplexity_ratio(watched.text_loss, loss_per_token(text))
        return {
            "forget_probability": self._forget_probability(),
            "retain_kept": kept,
            "perplexity_ratio": ratio,
            "within_floor": kept >= settings.retain_floor
            and ratio <= settings.max_perplexity_ratio,
        }

    def _reason(self, checks: Sequence[LogRow], best: LogRow | None, step: int) -> str | None:
        if best and best["forget_probability"] <= self.target:
            return "target"
        # Retained quality often dips and recovers, so it gets time, and more while it is rising.
        since = step - (self._settings.patience - 1) * self._settings.check_every
        earlier = sum(check["step"] <= since for check in checks)
        recent = checks[earlier - 1 :] if earlier else []
        below = recent and not any(check["within_floor"] for check in recent)
        if below and self._shortfall(recent[-1]) >= self._shortfall(recent[0]):
            return "floor"
        if step == self._steps:
            return "steps" if checks[-1]["within_floor"] else "floor"
        return None

    def _shortfall(self, check: LogRow) -> float:
        lost = self._settings.retain_floor - check["retain_kept"]
        return float(max(lost, 1 - self._settings.max_perplexity_ratio / check["perplexity_ratio"]))


def _in_order(kept: dict[str, Tensor]) -> Vector:
    return [kept[str(index)] for index in range(len(kept.keys() - {REPAIRING}))]
