"""CoIPO: does contrasting prompts keep more accuracy under noise than plain fine-tuning?

distilgpt2 learns four tasks, each asking whether a CLINC150 request belongs to one domain. They
share their inputs and their labels, so only the instruction tells them apart. Noise has a strength
of 0.8. Every arm takes 150 steps of about 32 prompts, so a loss that reads more prompts a row gets
fewer rows. A pilot of `sft` alone, on other test rows, showed that the noise leaves room. Nothing
is tuned. The effect is the lead of the authors' loss, `released`, over `sft` in noisy accuracy,
paired over 240 unseen requests.
"""

from functools import partial
from pathlib import Path
from random import Random

import numpy as np

from inputs import Row, read
from ownership.thefts import load
from tllm.ops.align.noise.items import Noiser, label_sets, read_items
from tllm.ops.align.noise.settings import NoiseSettings
from tllm.ops.align.noise.tolerance import CLEAN, answer_all
from tllm.ops.core.text.examples import Formatter
from tllm.ops.core.text.tokens import Encoder
from trials.trial import SMALL, Trial, cell

DOMAINS = {
    "travel": "travel and holidays",
    "home": "music, lists and reminders",
    "auto_and_commute": "driving and traffic",
    "kitchen_and_dining": "cooking and restaurants",
}
WORDINGS = ("Is this about {}?", "Does it concern {}?", "Is the topic {}?")
BATCHES = {"sft": 32, "noisy-sft": 16, "consistency": 16, "bounded": 11, "released": 8}
STRENGTH, STEPS, RATE = 0.8, 150, 2e-4


def rows(requests: list[Row], chance: Random) -> list[Row]:
    found = []
    for request in chance.sample(requests, len(requests)):
        fits, others = chance.random() < 0.5, [d for d in DOMAINS if d != request["domain"]]
        task = request["domain"] if fits else chance.choice(others)
        instruction = chance.choice(WORDINGS).format(DOMAINS[task]) + "\n{input}\nAnswer:"
        found.append(
            {
                "task": task,
                "instruction": instruction,
                "input": request["text"],
                "target": "yes" if fits else "no",
            }
        )
    return found


def accuracies(saved: Path, test: list[Row]) -> list[tuple[float, float]]:
    """For each row, on the clean prompt and on the noisy ones."""
    model, items = load(saved, True), read_items(test)
    words = Formatter(Encoder(model.tokenizer), 256, chat=None, window=256)
    answers = answer_all(
        model, Noiser(words, NoiseSettings(strength=STRENGTH), label_sets(items)), items, 0
    )
    return [
        (row.pop(CLEAN).accuracy, np.mean([a.accuracy for a in row.values()])) for row in answers
    ]


def main(trial: Trial) -> None:
    train, test = (
        rows(read(trial.data / f"clinc-topics/{p}.jsonl"), Random(0)) for p in ("train", "val")
    )
    shared = [
        "align",
        "noise",
        "--model",
        SMALL,
        "--data",
        trial.rows("train", train),
        "--strength",
        STRENGTH,
    ]
    shared += ["--eval-data", trial.rows("few", test[-8:]), "--steps", STEPS, "--lr", RATE]
    noisy, table = {}, []
    for loss, size in BATCHES.items():
        trial.tllm(loss, *shared, "--loss", loss, "--batch-size", size)
        scored = trial.once(f"{loss}.scores", partial(accuracies, trial.folder / loss, test[:240]))
        clean, noisy[loss] = np.array(scored).T
        table.append(
            {
                "`--loss`": f"`{loss}`",
                "Clean accuracy": cell(clean),
                "Noisy accuracy": cell(noisy[loss]),
            }
        )
    leads = {
        "Noisy accuracy, over `sft`": noisy["released"] - noisy["sft"],
        "over `noisy-sft`": noisy["released"] - noisy["noisy-sft"],
    }
    trial.report(table, leads)


if __name__ == "__main__":
    main(Trial())
