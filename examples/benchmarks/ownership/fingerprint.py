"""Each method on the populations' unseen runs and copies: ownership.fingerprint FOLDER"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import transformers

from tables import record
from tllm.ops.core.uncertainty import auroc
from tllm.ops.fingerprint import FingerprintSettings, Suspect, create, verify

KINDS = {
    "causal": "GPT-2 on WikiText",
    "text": "Llama classifier on BANKING77",
    "image": "ResNet on Fashion-MNIST",
}
ARMS = {
    "`liteguard`": FingerprintSettings(),
    "`--no-snapshots`": FingerprintSettings(snapshots=False),
    "`metav`": FingerprintSettings(method="metav"),
    "`distance`": FingerprintSettings(method="distance"),
}
ACCESSES = ("scores", "answers")


class Suspects:
    def __init__(self, folder: Path) -> None:
        copies, others = (sorted((folder / part).iterdir()) for part in ("copies", "unknown"))
        self._folder, self._models = folder, [*copies, *others]
        self.stolen = np.arange(len(self._models)) < len(copies)
        self.distilled = np.array([path.name.startswith("distilled") for path in self._models])

    def tested(
        self, known: Path, settings: FingerprintSettings
    ) -> Iterator[tuple[float, np.ndarray]]:
        """For each access, the AUC and which suspects are accused."""
        key = self._folder / "owner.key"
        create(key, [known], model=self._folder / "protected", settings=settings, force=True)
        for access in ACCESSES:
            found = [verify(key, Suspect(model=m), access=access).metrics for m in self._models]
            scores = np.array([row["score"] for row in found])
            yield auroc(scores, self.stolen), np.array([r["verdict"] == "detected" for r in found])


def populations(folder: Path) -> Iterator[dict[str, str]]:
    for kind, title in KINDS.items():
        suspects = Suspects(folder / kind)
        groups = {
            "Copies detected of 24": suspects.stolen,
            "Distilled ones of 6": suspects.distilled,
            "Innocents accused of 40": ~suspects.stolen,
        }
        for name, settings in ARMS.items():
            found = list(suspects.tested(folder / kind / "known", settings))
            row = {"Population": title, "Method": name}
            row["AUC"] = ", ".join(f"{area:.3f}" for area, _ in found)
            for column, among in groups.items():
                row[column] = ", ".join(str(accused[among].sum()) for _, accused in found)
            yield row


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    record("fingerprint-populations", "fingerprint", list(populations(Path(sys.argv[1]))))
