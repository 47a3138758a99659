"""Each method on a population's unseen runs and copies: ownership.fingerprint FOLDER"""

import sys
from pathlib import Path

import numpy as np
import transformers

from tables import markdown
from tllm.ops.core.uncertainty import auroc
from tllm.ops.fingerprint import FingerprintSettings, Suspect, create, verify

ARMS = {
    "liteguard": FingerprintSettings(),
    "no snapshots": FingerprintSettings(snapshots=False),
    "metav": FingerprintSettings(method="metav"),
    "distance": FingerprintSettings(method="distance"),
}


def main(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    copies, others = (sorted((folder / part).iterdir()) for part in ("copies", "unknown"))
    key, table = folder / "owner.key", []
    stolen = np.arange(len(copies) + len(others)) < len(copies)
    distilled = np.array([path.name.startswith("distilled") for path in (*copies, *others)])
    for name, settings in ARMS.items():
        create(key, [folder / "known"], model=folder / "protected", settings=settings, force=True)
        for access in ("scores", "answers"):
            found = [
                verify(key, Suspect(model=m), access=access).metrics for m in (*copies, *others)
            ]
            scores = np.array([row["score"] for row in found])
            accused = np.array([row["verdict"] == "detected" for row in found])
            row = {"method": name, "access": access, "AUC": f"{auroc(scores, stolen):.3f}"}
            for title, among in {
                "copies": stolen,
                "distilled": distilled,
                "others": ~stolen,
            }.items():
                row[f"{title} accused"] = f"{accused[among].sum()} of {among.sum()}"
            table.append(row)
    print(markdown(table))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
