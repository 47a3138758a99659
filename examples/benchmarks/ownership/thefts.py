"""What a thief might do to a causal model. To save a pruned copy: ownership.thefts MODEL FOLDER"""

import sys
from collections.abc import Sequence

import torch

from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.compression import prune_weights
from tllm.ops.core.models.likelihood import OutputSpec, run_examples
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.loop import Loop
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.steps import LogRow, SFTStep, TrainStep, soft_gradient
from tllm.ops.core.training.trainable import TrainableModel, Vector


def load(model: object, bfloat16: bool = False) -> Model:
    dtype = torch.bfloat16 if bfloat16 else None
    return load_model(open_checkpoint(str(model)), RunOptions(), dtype)


def body(model: Model) -> torch.nn.Module:
    return torch.nn.ModuleList(model.blocks)


def fine_tune(model: Model, examples: Sequence[Example], plan: TrainPlan) -> Model:
    with torch.enable_grad():
        Loop(SFTStep(TrainableModel(model, plan, 0), examples, plan.batch_size, 0), plan).run()
    return model


class _Copying(TrainStep):
    def __init__(
        self, trainable: TrainableModel, teacher: Model, batches: list[Sequence[Example]]
    ) -> None:
        super().__init__(trainable)
        self._teacher, self._batches = teacher, batches

    def gradient(self, step: int) -> tuple[Vector, LogRow]:
        batch = self._batches[step]
        with torch.no_grad():
            logits = run_examples(self._teacher, batch, OutputSpec(whole=True))[0]
        rows = logits.split([len(example.scored) for example in batch])
        loss, gradient = soft_gradient(self.trainable, batch, rows, 2.0)
        return gradient, {"loss": loss}


def distil(student: Model, teacher: Model, examples: Sequence[Example], plan: TrainPlan) -> Model:
    batches = [examples[step :: plan.steps] for step in range(plan.steps)]
    with torch.enable_grad():
        Loop(_Copying(TrainableModel(student, plan, 0), teacher, batches), plan).run()
    return student


if __name__ == "__main__":
    pruned = load(sys.argv[1])
    prune_weights(body(pruned), 0.4)
    for part in (pruned.net, pruned.tokenizer):
        part.save_pretrained(sys.argv[2])
