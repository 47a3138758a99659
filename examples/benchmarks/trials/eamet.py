"""EAMET: does aligning the residuals with the keys let more facts hold?

distilgpt2 takes CounterFact's first 3,000 facts, which is too many for it. Both arms use EAMET's
paper recipe, so the layers, clip, start and covariance weight are equal. The baseline has no
alignment terms, which makes it MEMIT. Nothing is tuned. The effect is the lead in strict efficacy,
paired by fact.
"""

from pathlib import Path

import numpy as np

from edit.data import select
from inputs import read
from trials.trial import SMALL, Trial, cell

ARMS = {"eamet": [], "memit": ["--alignment-weight", "0"]}
NAMES = {"eamet": "EAMET", "memit": "MEMIT at the same settings"}
FLAGS = ["--recipe", "paper", "--dtype", "bfloat16", "--scored-facts", "50"]
FLAGS += ["--collapse-ratio", "1e6", "--require", "efficacy>=0"]


def main(trial: Trial) -> None:
    facts, held, rows = trial.rows("facts", select(trial.data, "counterfact", 3000)), {}, []
    for arm, flags in ARMS.items():
        result = trial.tllm(arm, "edit", "--model", SMALL, "--facts", facts, *FLAGS, *flags)
        held[arm] = np.array(
            [row["held"] for row in read(Path(result["details"]["report"]))], float
        )
        ratio = f"{result['metrics']['perplexity_ratio']:.2f}"
        rows.append({"Method": NAMES[arm], "Efficacy": cell(held[arm]), "Perplexity ratio": ratio})
    trial.report(rows, {"Efficacy, over MEMIT": held["eamet"] - held["memit"]})


if __name__ == "__main__":
    main(Trial())
