"""Hyperparameters for DP: do a bound and a batch size that suit the budget beat fixed ones?

Clipping: distilgpt2 learns 1,280 BANKING77 requests with LoRA, in two epochs of 128-row batches, at
a tight and at a loose ε. The bound is the default, or the usual 1, or 10, and the rate is the
default. The effect is the fall in loss from C = 1 at the tight ε, paired over 300 test requests.

Batch size: the default classifier learns BANKING77 at ε = 0.5, with the recommended batch or with
the full batch that the usual rule picks. Each gets the best of three rates on a fifth of the
training rows. The effect is the lead in accuracy, paired over five seeds of the noise.
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import torch

from dp_tune.grid import RATES, Bench
from inputs import read
from ownership.thefts import load
from tllm.ops.core.models.likelihood import token_scores
from tllm.ops.core.text.examples import running_text
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.dp_tune.budget.batch_size import Budget, candidates, recommend, sizes
from tllm.ops.dp_tune.settings import CLIP, EPOCHS, FEWEST_STEPS
from trials.trial import SMALL, Trial, cell

EPSILONS, SEEDS = (1, 8), range(5)
CLIPS = {"Chosen": [], "1": ["--clip", 1], "10": ["--clip", 10]}


@torch.no_grad()
def losses(saved: Path, texts: list[str]) -> list[float]:
    encoder = Encoder((model := load(saved, True)).tokenizer)
    examples = [running_text(encoder.plain(text).ids) for text in texts]
    return [-float(scores.mean()) for scores in token_scores(model, examples, "Scoring")]


@torch.no_grad()
def batches(data: Path) -> dict[int, list[float]]:
    bench, found = Bench(data), {}
    budget = Budget(len(bench.rows), EPOCHS["classifier"], 0.5, 1e-5)
    chosen = recommend(candidates(budget, sizes(budget, FEWEST_STEPS)), FEWEST_STEPS)
    for size in (chosen, len(bench.rows)):
        accuracy = partial(bench.accuracy, budget, size, budget.noise(size), CLIP)
        rate = max(RATES, key=partial(accuracy, seed=-1))
        found[size] = [accuracy(rate, seed) for seed in SEEDS]
    return found


def main(trial: Trial) -> None:
    train, test = (
        Random(0).sample(
            [row["text"] for row in read(trial.data / f"banking77/{part}.jsonl")], count
        )
        for part, count in (("train", 1280), ("test", 300))
    )
    data, found, rows = trial.rows("private", ({"text": text} for text in train)), {}, []
    shared = [
        "dp-tune",
        "--model",
        SMALL,
        "--data",
        data,
        "--epochs",
        2,
        "--batch-size",
        128,
        "--base-dtype",
        "bfloat16",
    ]
    for epsilon in EPSILONS:
        for clip, flags in CLIPS.items():
            with (
                tempfile.TemporaryDirectory() as state
            ):  # the data is public, so each run gets a fresh budget
                os.environ["TLLM_STATE"], name = state, f"{epsilon}-{clip}"
                result = trial.tllm(
                    name, *shared, "--epsilon", epsilon, "--ledger", Path(state, "ledger"), *flags
                )
            found[name] = np.array(
                trial.once(f"{name}.losses", partial(losses, trial.folder / name, test))
            )
            bound = f"{result['details']['trials'][0]['clip']:.2g}" + " (default)" * (not flags)
            rows.append(
                {
                    "Model": "LoRA",
                    "ε": str(epsilon),
                    "Batch": "128",
                    "Clip": bound,
                    "Result": f"Loss {cell(found[name])}",
                }
            )
    accuracies = trial.once("batches", partial(batches, trial.data))
    for size, own in accuracies.items():
        rows.append(
            {
                "Model": "Classifier",
                "ε": "0.5",
                "Batch": f"{int(size):,}",
                "Clip": str(CLIP),
                "Result": f"Accuracy {cell(own)}",
            }
        )
    chosen, full = map(np.array, accuracies.values())
    leads = {
        "Loss, below a fixed bound's": found["1-1"] - found["1-Chosen"],
        "accuracy, over the full batch": chosen - full,
    }
    trial.report(rows, leads, SEEDS)


if __name__ == "__main__":
    main(Trial())
