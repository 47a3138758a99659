"""CoIPO: does contrasting prompts keep more accuracy under noise than plain fine-tuning?

distilgpt2 learns four tasks, each asking whether a CLINC150 request belongs to one domain. They
share their inputs and their labels, so only the instruction tells them apart. Noise has a strength
of 0.8. Every arm takes 150 steps of about 32 prompts, so a loss that reads more prompts a row gets
fewer rows. A pilot of `sft` alone, on other test rows, showed that the noise leaves room. Nothing
is tuned. The effect is the lead of the authors' loss, `released`, over `sft` in noisy accuracy,
paired over 240 unseen requests.

Only `sft` learnt the tasks in that time. So a second stage was added, to choose the default and not
to judge the paper: it starts from the `sft` model, and takes 50 more steps at a quarter of the
rate. Our `staged` loss, which joins the two stages, was added last.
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
BATCHES = {
    "sft": 32,
    "noisy-sft": 16,
    "consistency": 16,
    "bounded": 11,
    "released": 8,
    "staged": 26,
}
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
    shared = ["align", "noise", "--strength", STRENGTH, "--eval-data", trial.rows("few", test[-8:])]
    table = []

    def run(name: str, loss: str, start: str, *flags: object) -> np.ndarray:
        trial.tllm(name, *shared, "--loss", loss, "--batch-size", BATCHES[loss], *flags)
        scored = trial.once(f"{name}.scores", partial(accuracies, trial.folder / name, test[:240]))
        clean, noisy = np.array(scored).T
        table.append(
            {
                "From": start,
                "`--loss`": f"`{loss}`",
                "Clean accuracy": cell(clean),
                "Noisy accuracy": cell(noisy),
            }
        )
        return noisy

    flags = ["--model", SMALL, "--data", trial.rows("train", train), "--steps", STEPS, "--lr", RATE]
    noisy = {loss: run(loss, loss, "distilgpt2", *flags) for loss in BATCHES}
    more = trial.rows("more", rows(read(trial.data / "clinc-topics/train.jsonl"), Random(1)))
    flags = [
        "--model",
        trial.folder / "sft",
        "--data",
        more,
        "--steps",
        50,
        "--lr",
        RATE / 4,
        "--no-keep-claims",
    ]
    for loss in ("sft", "noisy-sft", "consistency"):
        run(f"then-{loss}", loss, "The `sft` model", *flags)
    leads = {
        "Noisy accuracy, over `sft`": noisy["released"] - noisy["sft"],
        "over `noisy-sft`": noisy["released"] - noisy["noisy-sft"],
    }
    trial.report(table, leads)


if __name__ == "__main__":
    main(Trial())
