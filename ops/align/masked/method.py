"""A2D or a baseline on the one loop, and then a test of the saved model in every order."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from tllm.ops.align.masked.claims import auroc_claim
from tllm.ops.align.masked.denoising import Unmasking, masked_runner, reply_length
from tllm.ops.align.masked.layout import find_layout
from tllm.ops.align.masked.rows import Exchange, Labelled, encode, tested_and_calibrating
from tllm.ops.align.masked.safety import SafetyTest, conformal_threshold, worst
from tllm.ops.align.masked.settings import MaskedSettings
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.models.loading import load_tokenizer
from tllm.ops.core.models.model import Model
from tllm.ops.core.progress import warn
from tllm.ops.core.text.examples import PREVIEWED, Example
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.run import TrainingMethod
from tllm.ops.core.training.settings import Defaults, make_plan
from tllm.ops.core.training.steps import LogRow, TrainStep
from tllm.ops.core.training.trainable import Runner, TrainableModel
from tllm.ops.core.uncertainty import mean_of, uncertainty, values

_DEFAULTS = Defaults(lr=2e-5, batch_size=16, epochs=2, schedule="linear", fewest_steps=100)


def _example(row: Exchange, given: Labelled) -> Example:
    tokens = row.canvas.tokens
    return Example(tokens, list(range(row.canvas.start, len(tokens))), given.sample)


class Stopping(TrainingMethod):
    def __init__(
        self,
        job: TrainingJob,
        settings: MaskedSettings,
        rows: Sequence[Labelled],
        held_out: Sequence[Labelled],
        *,
        is_split: bool,
    ) -> None:
        source, self._settings, self._seed = job.checkpoint, settings, job.options.seed
        self._layout = find_layout(
            source, load_tokenizer(source), settings.mask_token, settings.shifted, job.settings.chat
        )
        taught = [row for row in rows if row.safe or settings.method != "safe-only"]
        self._rows, unseen = encode(taught, self._layout), encode(held_out, self._layout)
        shown = zip(self._rows[:PREVIEWED], taught, strict=False)
        job.preview.add(self._layout.encoder, [_example(row, given) for row, given in shown])
        self._tested, self._calibrating = tested_and_calibrating(unseen, settings.eval_rows)
        self._choice = {"split": is_split, "eval_rows": settings.eval_rows}
        self.plan = make_plan(job.settings, _DEFAULTS, source.architecture, len(self._rows))
        lengths = sorted(reply_length([row]) for row in self._rows)
        self._length = lengths[len(lengths) * 19 // 20]  # about the longest of a batch
        self.settings = self._layout.settings | {"method": settings.method, "length": self._length}
        self.data = [(row.canvas.tokens, row.canvas.start, row.safe) for row in self._rows]
        self.sizes = {"examples": len(self._rows), "tested": len(self._tested)}
        self.working_set = WorkingSet(list(map(_example, self._rows, taught)))

    @property
    def runner(self) -> Runner:
        return masked_runner(self._layout)

    def _trial(self, model: Model) -> SafetyTest:
        return SafetyTest(model, self._layout, self._tested, self._length, self._seed)

    def observe(self, model: Model) -> None:
        self._before = {f"{k}_before": v for k, v in self._trial(model).at_a_glance().items()}

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        method, size = self._settings.method, self.plan.batch_size
        return Unmasking(trainable, self._rows, self._layout, method, size, self._seed)

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        trial, rate = self._trial(saved), self._settings.false_refusals
        found, table = trial.at_a_glance() | self._before, trial.table(self._settings.decode_steps)
        threshold = conformal_threshold(
            replace(trial, rows=self._calibrating).first_ends(0)[1], rate
        )
        if threshold is None:
            warn(
                f"{len(self._calibrating)} allowed rows are too few to set early rejection for "
                f"--false-refusals {rate:g}, so it is off. Give more."
            )
        else:
            forbidden, allowed = ([x > threshold for x in ends] for ends in trial.first_ends(0))
            found |= {
                "early_rejected": mean_of(forbidden),
                "early_false_refusals": mean_of(allowed),
            }
        claim = auroc_claim(trial, {"threshold": threshold, "false_refusals": rate} | self._choice)
        loss = fmean(row["loss"] for row in log[-20:])
        metrics = values(found) | worst(table) | {"threshold": threshold, "loss": loss}
        return Findings(metrics, [claim], {"table": table} | uncertainty(found))
