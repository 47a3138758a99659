"""Supervised fine-tuning."""

from collections.abc import Sequence

from tllm.ops.core.checkpoints.evidence import as_lines, private_name
from tllm.ops.core.lifecycle.method import Findings
from tllm.ops.core.lifecycle.operation import current_call
from tllm.ops.core.models.likelihood import loss_per_token, token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.text.examples import Example, Formatter, examples_digest
from tllm.ops.core.text.samples import Sample, subsample
from tllm.ops.core.training.job import TrainingJob
from tllm.ops.core.training.run import TrainingMethod, formatter
from tllm.ops.core.training.settings import make_plan
from tllm.ops.core.training.steps import SFT_DEFAULTS, LogRow, SFTStep, TrainStep
from tllm.ops.core.training.trainable import TrainableModel

SCORED_ROWS = 256  # of the training data; all held-out rows are scored
LOSS_TOLERANCE = 0.1  # nats, which is a tenth of each token's probability, however small
EXAMPLES = "examples.jsonl"


def row_of(example: Example) -> LogRow:
    return {"tokens": example.tokens, "scored": example.scored}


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
        self.sizes = {
            "examples": len(self._examples),
            "scored_tokens": self._examples.scored_tokens,
        }

    def train_step(self, trainable: TrainableModel) -> TrainStep:
        return SFTStep(trainable, self._examples, self.plan.batch_size, self._seed)

    def measure(self, saved: Model, log: Sequence[LogRow]) -> Findings:
        sets: dict[str, Sequence[Example]] = {
            "loss": subsample(self._examples, SCORED_ROWS),
            "eval_loss": self._held_out,
        }
        metrics = {
            name: loss_per_token(token_scores(saved, examples, "Scoring"))
            for name, examples in sets.items()
            if examples
        }
        claims = [
            Claim(check=f"sft.{name}", value=value, tolerance=LOSS_TOLERANCE, better="lower")
            for name, value in metrics.items()
        ]
        if self._from_files:
            return Findings(metrics, claims)
        # The text was made during the run, so no --with could supply it.
        claim = claims[0].model_copy(update={"files": {"examples": private_name(EXAMPLES)}})
        return Findings(metrics, [claim], private={EXAMPLES: as_lines(map(row_of, sets["loss"]))})
