"""LiteGuard: with one independent model to fit on, does it tell copies from innocent models?

The populations are the fingerprint benchmark's, less the text classifiers, on which every method
has an AUC of 1. Each of five known models in turn is the only one to fit on. MetaV gets the same
queries, and nothing is tuned. The effect is the lead in AUC, averaged over the populations and both
kinds of access, and paired over those five fits. That averaging was chosen after a first run.
"""

import numpy as np

from ownership.fingerprint import ACCESSES, ARMS, KINDS, Suspects
from trials.trial import Trial, cell

FITS, METHODS = 5, list(ARMS)[:3]


def main(trial: Trial) -> None:
    areas, rows = [], []
    for kind in ("causal", "image"):
        folder = trial.folder.parents[1] / "fingerprint" / kind
        suspects, known = Suspects(folder), sorted((folder / "known").iterdir())[:FITS]
        found = [
            [[a for a, _ in suspects.tested(m, ARMS[name])] for m in known] for name in METHODS
        ]
        for access, own in zip(ACCESSES, np.array(found).transpose(2, 0, 1), strict=True):
            areas.append(own)
            row = {"Population": KINDS[kind], "Access": f"`{access}`"}
            rows.append(row | dict(zip(METHODS, map(cell, own), strict=True)))
    ours, plain, metav = np.mean(areas, 0)
    trial.report(rows, {"AUC, over MetaV": ours - metav, "over no snapshots": ours - plain})


if __name__ == "__main__":
    main(Trial())
