"""HoE: do routed experts trade objectives off better than averaged weights do?

distilgpt2 is first tuned on film text, so that its style is no objective. It then gets LoRA experts
for negative reviews, plot summaries and BANKING77's requests. An objective's score is the
likelihood of unseen sentences of its kind. These three were chosen because an earlier benchmark
showed that they conflict. The effect is the lead over Rewarded Soups in the Tchebycheff value,
which measures how well a preference is met. It is a mean over the preferences, paired over four
parts of the test sentences.
"""

from random import Random

import numpy as np

from align.data import experts
from inputs import read
from trials.trial import SMALL, Trial, cell

OBJECTIVES, MIXTURES, PARTS, ROWS = (
    ("negative", "plots", "bank"),
    ("hoe", "experts", "soup", "mod"),
    4,
    12,
)


def main(trial: Trial) -> None:
    experts(trial.data, at := trial.folder, Random(0))

    def each(flag: str, suffix: str) -> list[str]:
        return [part for name in OBJECTIVES for part in (flag, f"{name}={at / name}{suffix}")]

    tune = ["align", "sft", "--epochs", 1, "--batch-size", 16]
    trial.tllm(
        "base", *tune, "--model", SMALL, "--data", at / "shared.jsonl", "--dtype", "bfloat16"
    )
    for name in OBJECTIVES:
        flags = ["--data", at / f"{name}-expert.jsonl", "--lr", 2e-3, "--lora-rank", 8, "--adapter"]
        trial.tllm(name, *tune, "--model", at / "base", *flags)
    flags = [
        *each("--expert", ""),
        *each("--reward", "-router.jsonl"),
        "--steps",
        20,
        "--batch-size",
        6,
    ]
    trial.tllm("bundle", "align", "experts", *flags)
    tables = []
    for part in range(PARTS):
        for name in OBJECTIVES:
            trial.rows(f"{name}-{part}", read(at / f"{name}-test.jsonl")[part::PARTS][:ROWS])
        sweep = [
            "align",
            "experts",
            "sweep",
            "--model",
            at / "bundle",
            *each("--reward", f"-{part}.jsonl"),
        ]
        table = trial.tllm(f"sweep-{part}", *sweep, out=False)["details"]["table"]
        tables.append({row["mixture"]: row for row in table})

    def over(mixture: str, metric: str = "tchebycheff") -> np.ndarray:
        return np.array([table[mixture][metric] for table in tables])

    rows = [
        {"`--mixture`": f"`{name}`"}
        | {m.title(): cell(over(name, m), 2) for m in ("tchebycheff", "hypervolume", "spearman")}
        for name in MIXTURES
    ]
    leads = {
        "Tchebycheff value, over `soup`": over("hoe") - over("soup"),
        "over `mod`": over("hoe") - over("mod"),
    }
    trial.report(rows, leads)


if __name__ == "__main__":
    main(Trial())
