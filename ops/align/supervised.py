"""Supervised fine-tuning."""

from collections.abc import Sequence

from tllm.ops.align.claims import loss_findings
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.keeping.lessons import Lessons
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.lifecycle.operation import current_call
from tllm.ops.core.models.model import Model
from tllm.ops.core.text.examples import Formatter, examples_digest
from tllm.ops.core.text.samples import Sample, subsample
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.memory import WorkingSet
from tllm.ops.core.training.run import HELD_ROWS, TrainingMethod, formatter
from tllm.ops.core.training.settings import make_plan
from tllm.ops.core.training.steps import SFT_DEFAULTS, LogRow, SFTStep, TrainStep
from tllm.ops.core.training.trainable import TrainableModel


class SFT(TrainingMethod):
    def __init__(
        self,
        job: TrainingJob,
        samples: Sequence[Sample],
        held_out: Sequence[Sample],
        *,
        closed: bool = True,
        words: Formatter | None = None,
    ) -> None:
        words, self._seed = words or formatter(job), job.options.seed
        self._examples = words.examples(samples, closed=closed)
        self._held_out = words.examples(held_out, closed=closed)
        shape = job.checkpoint.architecture
        self.plan = make_plan(job.settings, SFT_DEFAULTS, shape, len(self._examples))
        self.settings, self._from_files = words.settings, current_call().command == "align sft"
        self.data = examples_digest(self._examples)
        self.lessons = Lessons(samples)
        self.working_set = WorkingSet(self._examples)
        self.sizes = {
            "examples": len(self._examples),
            "scored_tokens": self._examples.scored_tokens,
        }

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        return SFTStep(trainable, self._examples, self.plan.batch_size, self._seed)

    def own_drills(self) -> list[Drill]:
        return [Drill("same", subsample(self._examples, HELD_ROWS))]

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        # Other commands make their text during the run, so no --with could supply it.
        return loss_findings(saved, self._examples, self._held_out, keep=not self._from_files)
