"""Correlated probit: do correlations predict a person's other preferences?

The Dublin West ballots are cut into five parts, and each is tested on after a fit to the others,
with default flags. The effect is the paper's: the lead over Plackett-Luce in predicting a voter's
choice between two candidates from their order of others, paired by part.
"""

import numpy as np

from tllm.ops.align.preferences.fitting import PLACKETT_LUCE
from trials.trial import Trial, cell

FOLDS = 5


def main(trial: Trial) -> None:
    header, *ballots = (trial.data / "dublin-west-rankings/rankings.csv").read_text().splitlines()
    tables = []
    for fold in range(FOLDS):
        files = [trial.folder / f"{part}-{fold}.csv" for part in ("train", "test")]
        for held, file in enumerate(files):
            own = [row for at, row in enumerate(ballots) if (at % FOLDS == fold) == held]
            file.write_text("\n".join([header, *own]))
        flags = ["--rankings", files[0], "--eval-rankings", files[1]]
        result = trial.tllm(f"{fold}.safetensors", "align", "preferences", *flags)
        tables.append({row["method"]: row for row in result["details"]["table"]})

    def over(method: str, metric: str) -> np.ndarray:
        return np.array([table[method][metric] for table in tables])

    rows = [
        {
            "Model": f"`{name}`",
            "Loss": cell(over(name, "loss")),
            "Accuracy": cell(over(name, "accuracy")),
        }
        for name in tables[0]
    ]
    own, rivals = (
        over("likelihood", "accuracy"),
        {
            PLACKETT_LUCE: "Accuracy, over Plackett-Luce",
            "independent": "over an independent probit",
        },
    )
    trial.report(rows, {title: own - over(name, "accuracy") for name, title in rivals.items()})


if __name__ == "__main__":
    main(Trial())
