"""BANKING77 accuracy by batch size and clipping bound: dp_tune.grid DATA

The data is public, so nothing is charged. Each cell takes the best of three learning rates on a
fifth of the training rows, and is then trained on all of them and scored on the test rows.
"""

import sys
from pathlib import Path
from statistics import fmean

import torch

from tables import markdown
from tllm.ops.core.options import RunOptions
from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.core.training.job import open_job
from tllm.ops.core.training.loop import Loop
from tllm.ops.dp_tune import PrivacySettings
from tllm.ops.dp_tune.budget.batch_size import Budget
from tllm.ops.dp_tune.data import label_list, read_units
from tllm.ops.dp_tune.settings import DEFAULT_ENCODER, EPOCHS
from tllm.ops.dp_tune.sgd.classifier import Classifier
from tllm.ops.dp_tune.sgd.mechanism import DPSGDStep, Mechanism
from tllm.ops.dp_tune.sgd.tasks import training_plan

BATCHES, RATES, SEEDS = (128, 512, 2048, 8003), (0.5, 1, 2), 2
CLIPS = {"0.001": 1e-3, "0.5": 0.5, "1": 1.0, "automatic": None}


class Bench:
    def __init__(self, data: Path) -> None:
        train, test = (read_units(data / f"banking77/{part}.jsonl") for part in ("train", "test"))
        settings, options = PrivacySettings(epsilon=1).training, RunOptions()
        self.job = open_job(
            DEFAULT_ENCODER,
            "unused",
            (),
            settings,
            options,
            force=False,
            resume=False,
            encoders=True,
        )
        self.private_model = Classifier(self.job, label_list(train))
        self.private_model.load(train)
        self.rows, self.test = self.private_model._rows, self.private_model._encode(test)
        self.validation = self.private_model._features[::5], self.private_model._targets[::5]

    def accuracy(
        self, budget: Budget, size: int, noise: float, clip: float | None, rate: float, seed: int
    ) -> float:
        """A seed below 0 marks a tuning run."""
        private_model, steps = self.private_model, budget.steps(size)
        private_model._rows = [row for row in self.rows if seed >= 0 or row.start % 5]
        private_model.weights[0].zero_()
        count = len(private_model._rows)
        mechanism = Mechanism(count, min(size, count), noise, SecureRandom(str(seed)), list, steps)
        plan = training_plan(self.job, steps, size, rate * private_model.default_rate(steps))
        Loop(DPSGDStep(private_model, mechanism, clip), plan).run()
        features, targets = self.test if seed >= 0 else self.validation
        return float(((features @ private_model.weights[0].T).argmax(1) == targets).float().mean())

    def cell(self, budget: Budget, size: int, noise: float, clip: float | None) -> str:
        rate = max(RATES, key=lambda rate: self.accuracy(budget, size, noise, clip, rate, -1))
        found = [self.accuracy(budget, size, noise, clip, rate, seed) for seed in range(SEEDS)]
        return f"{fmean(found):.3f}"


@torch.no_grad()
def main(data: Path) -> None:
    bench, table = Bench(data), []
    for epsilon in (0.5, 8):
        budget = Budget(len(bench.rows), EPOCHS["classifier"], epsilon, 1e-5)
        for size in BATCHES:
            noise, steps = budget.noise(size), budget.steps(size)
            row = {"ε": f"{epsilon}", "batch": f"{size}", "σ√T": f"{noise * steps**0.5:.1f}"}
            table.append(row | {n: bench.cell(budget, size, noise, c) for n, c in CLIPS.items()})
            print(table[-1], file=sys.stderr)
    print(markdown(table))
    print(f"With no noise and no clipping: {bench.cell(budget, 2048, 0, 2.0)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
