"""PCMS: at equal harm, does it lower a topic further than the other estimators do?

It reads the steering benchmark's runs, where every vector is fitted to the same budget of harm, and
scored on Dolly's even-numbered alcohol rows. Their means were known when this was written. The
effect is the lead over the unprojected mean shift, `ums`, in the loss on an answer's first alcohol
word, paired by answer.
"""

import json

import numpy as np

from trials.trial import Trial


def main(trial: Trial) -> None:
    def losses(arm: str) -> np.ndarray:
        run = trial.folder.parents[1] / f"steer-report/{arm}.json"
        return np.array(json.loads(run.read_text())["word_loss"])

    names = {
        "ums": "Loss on the topic's word, over `ums`",
        "ilcs": "over `ilcs`",
        "pca": "over `pca`",
    }
    trial.report([], {name: losses("pcms") - losses(arm) for arm, name in names.items()})


if __name__ == "__main__":
    main(Trial())
