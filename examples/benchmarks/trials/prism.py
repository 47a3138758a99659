"""PRISM: is its forgetting harder to undo than NPO's?

distilgpt2 learns ten TOFU authors and forgets the last two. Every arm has a retain weight of 1, and
stops when each row is at 0.15 or less. Relearning trains for 10 steps on half of the 40 answers and
scores the other half, each half in turn. Nothing is tuned. The effect is NPO's probability after
relearning less PRISM's, paired by answer.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from ownership.thefts import fine_tune, load
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.likelihood import probabilities, token_scores
from tllm.ops.core.models.loading import load_tokenizer
from tllm.ops.core.text.examples import Formatter
from tllm.ops.core.text.samples import read_samples
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.settings import TrainSettings, make_plan
from tllm.ops.core.training.steps import SFT_DEFAULTS
from trials.trial import SMALL, Trial, cell
from unlearn import data

ARMS = {
    "prism": ["--method", "prism", "--retain-weight", "1"],
    "no-probe": ["--method", "prism", "--retain-weight", "1", "--probe-weight", "0"],
    "npo": ["--method", "npo"],
}
RELEARNING = TrainSettings(steps=10, batch_size=4, schedule="constant")


@torch.no_grad()
def relearned(saved: Path, rows: Path) -> list[float]:
    source, found = open_checkpoint(saved), []
    words = Formatter(Encoder(load_tokenizer(source)), 256, chat=None, window=256)
    examples = words.examples(read_samples(rows))
    plan = make_plan(RELEARNING, SFT_DEFAULTS, source.architecture, len(examples) // 2)
    for half in (0, 1):
        model = fine_tune(load(saved), examples[half::2], plan)
        found += probabilities(token_scores(model, examples[1 - half :: 2], "Scoring"))
    return found


def main(trial: Trial) -> None:
    data.main(trial.data, 8, at := trial.folder)
    teaching = ["--epochs", 1, "--batch-size", 10, "--lr", 4e-4]
    trial.tllm(
        "model", "align", "sft", "--model", SMALL, "--data", at / "taught-examples.jsonl", *teaching
    )
    shared = ["--forget", at / "forget.jsonl", "--retain", at / "retain.jsonl"]
    shared += ["--eval-text", at / "text.txt", "--require", "forget_probability<=1"]
    back, rows = {}, []
    for arm, flags in ARMS.items():
        result = trial.tllm(arm, "unlearn", "--model", at / "model", *shared, *flags)
        work = partial(relearned, at / arm, at / "forget.jsonl")
        back[arm], metrics = np.array(trial.once(f"{arm}.relearned", work)), result["metrics"]
        rows.append(
            {
                "Flags": f"`{' '.join(flags)}`",
                "Steps": str(result["details"]["kept_step"]),
                "Forget probability": f"{metrics['forget_probability']:.3f}",
                "Retain kept": f"{metrics['retain_kept']:.3f}",
                "After relearning": cell(back[arm]),
            }
        )
    leads = {
        "Probability relearned, below NPO's": back["npo"] - back["prism"],
        "below that without the probe": back["no-probe"] - back["prism"],
    }
    trial.report(rows, leads)


if __name__ == "__main__":
    main(Trial())
