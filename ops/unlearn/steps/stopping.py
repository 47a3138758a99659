"""When to stop: once every row is forgotten, and never with less retained than the user allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from tllm.ops.core.models.likelihood import loss_per_token, probabilities
from tllm.ops.core.models.scoring import perplexity_ratio
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.loop import DivergedError
from tllm.ops.core.training.steps import LogRow
from tllm.ops.core.training.trainable import TrainableModel, Vector
from tllm.ops.unlearn.settings import UnlearnSettings
from tllm.ops.unlearn.steps.remaining import RemainingRows

REPAIRING = "repairing"  # its key among the kept weights
_BEST = "best."  # and the start of the best weights' keys
_SHORTEST_GAP = 2  # steps between two checks
_CLOSE = 0.9  # of the target; a check below this has overshot
_HALVINGS = 5


@dataclass(frozen=True)
class Monitored:
    """What must be retained and is scored during training, and its scores at the start."""

    retain: list[Example]
    text: list[Example]
    retain_probability: float
    text_loss: float

    def check(self, trainable: TrainableModel, settings: UnlearnSettings) -> LogRow:
        retain, text = (trainable.read(rows).log_probs for rows in (self.retain, self.text))
        kept = fmean(probabilities(retain)) / self.retain_probability
        ratio = perplexity_ratio(self.text_loss, loss_per_token(text))
        is_within = kept >= settings.retain_floor and ratio <= settings.max_perplexity_ratio
        return {"retain_kept": kept, "perplexity_ratio": ratio, "within_floor": is_within}


class EarlyStopping:
    """Checks now and then, and keeps the weights that forgot most within the floor."""

    def __init__(
        self,
        trainable: TrainableModel,
        rows: RemainingRows,
        watched: Monitored,
        settings: UnlearnSettings,
        steps: int,
        *,
        steps_back: bool,
        fewest: int = 0,
    ) -> None:
        self._trainable, self._watched, self._settings = trainable, watched, settings
        self.rows, self.kept, self._steps, self._first = rows, rows.kept, steps, rows.summary()
        self._fewest = fewest
        self._start, self._steps_back = self._stored() if steps_back else [], steps_back

    def review(self, log: Sequence[LogRow]) -> LogRow:
        """A check's figures, if one is due. On stopping, the best weights are put in place."""
        step, checks, kept = len(log), [row for row in log if "within_floor" in row], self.kept
        if step < min(self._next_check(checks), self._steps):
            return {}
        found = self.rows.check(step) | self._watched.check(self._trainable, self._settings)
        is_past = found["forget_probability_max"] < _CLOSE * self.rows.aim
        if self._steps_back and is_past and not found["rows_left"]:
            found = self._step_back(self._best() or self._start) or found
        checks.append({"step": step, **found})
        best = min((c for c in reversed(checks) if c["within_floor"]), key=self._rank, default=None)
        stopped = self._reason(checks, step)
        if stopped == "target":
            best = checks[-1]
        if best is checks[-1] and not stopped:
            self._start = []  # never needed again
            kept.update({f"{_BEST}{at}": weight for at, weight in enumerate(self._stored())})
        if not stopped:
            # More forgetting would not help a model that has only the floor left to meet.
            kept[REPAIRING] = torch.tensor(float(not (found["rows_over"] or found["within_floor"])))
            return found
        if best is None:
            raise DivergedError(
                "Every check found retained quality below the floor, so nothing was saved. At the "
                f"last, retain_kept was {found['retain_kept']:.3g} and perplexity_ratio "
                f"{found['perplexity_ratio']:.3g}. "
                "Give more --retain data, or relax --retain-floor and --max-perplexity-ratio."
            )
        if best is not checks[-1]:
            self._trainable.assign(self._best())
        return found | {
            "stopped": stopped if best["rows_over"] else "target",
            "kept_step": best["step"],
        }

    def _stored(self) -> Vector:
        return [weight.to("cpu", copy=True) for weight in self._trainable.weights]

    def _rank(self, check: LogRow) -> tuple[float, ...]:
        is_silent = check["declined"] < self.rows.declining
        return check["rows_over"], is_silent, check["forget_probability"]

    def _best(self) -> Vector:
        count = sum(key.startswith(_BEST) for key in self.kept)
        return [self.kept[f"{_BEST}{at}"] for at in range(count)]

    def _step_back(self, anchor: Vector) -> LogRow | None:
        """Move towards `anchor` for as long as the target holds, and check there.

        If that check is below the floor, the move is undone.
        """
        trainable, reached, before = self._trainable, self._stored(), dict(self.kept)

        def move(share: float) -> None:
            for weight, start, end in zip(trainable.weights, reached, anchor, strict=True):
                weight.copy_(start.lerp(end, share))

        enough, too_far = 0.0, 1.0
        for _ in range(_HALVINGS):
            move(middle := (enough + too_far) / 2)
            left = self.rows.check_all()["rows_left"]
            enough, too_far = (enough, middle) if left else (middle, too_far)
        move(enough)
        found = self.rows.check_all() | self._watched.check(trainable, self._settings)
        if found["within_floor"]:
            return found | {"stepped_back": enough}
        trainable.assign(reached)
        self.kept.update(before)
        return None

    def _next_check(self, checks: Sequence[LogRow]) -> int:
        """Sooner than usual if, at the present rate, no row will be left by then."""
        start = {"step": 0, **self._first}
        *_, earlier, last = [start, start, *checks]
        then, now = (math.log(max(row["forget_probability_max"], 1e-30)) for row in (earlier, last))
        gap, left = self._settings.check_every, now - math.log(max(self.rows.aim, 1e-30))
        if left > 0 and then > now:
            needed = math.ceil(left / (then - now) * (last["step"] - earlier["step"]))
            epoch = math.ceil(last["rows_left"] / self.rows.batch_size)
            gap = min(gap, max(needed, 2 * epoch, _SHORTEST_GAP))
        # No check can end training before that, so one is enough to watch the floor.
        return max(
            int(last["step"] + gap),
            min(self._fewest, last["step"] + 2 * self._settings.check_every),
        )

    def _reason(self, checks: Sequence[LogRow], step: int) -> str | None:
        # The margin gets one more interval after the target, and no longer.
        meets = [not c["rows_over"] and c["declined"] >= self.rows.declining for c in checks[-2:]]
        is_deep = checks[-1]["forget_probability_max"] <= self.rows.aim
        is_done = meets[-1] and (is_deep or meets == [True, True]) and step >= self._fewest
        if checks[-1]["within_floor"] and is_done:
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
