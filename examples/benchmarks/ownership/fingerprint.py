"""Each method on populations' unseen runs and copies: ownership.fingerprint TABLE FOLDER

`populations` uses the default flags. `one-model` is the paper's setting: each of five known models
in turn is the only one to fit on, and the methods are compared by the mean of their five AUCs.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import transformers

from tables import record
from tllm.ops.core.uncertainty import auroc, mean_of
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
ACCESSES, REPEATS = ("scores", "answers"), 5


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


def one_model(folder: Path) -> Iterator[dict[str, str]]:
    for kind in ("causal", "image"):  # on the text classifiers, every method has an AUC of 1
        suspects, known = Suspects(folder / kind), sorted((folder / kind / "known").iterdir())
        areas = {
            name: np.array([[a for a, _ in suspects.tested(m, settings)] for m in known[:REPEATS]])
            for name, settings in list(ARMS.items())[:3]
        }
        ours = areas.pop("`liteguard`")
        for at, access in enumerate(ACCESSES):
            row = {"Population": KINDS[kind], "Access": f"`{access}`"}
            row["LiteGuard's AUC"] = f"{ours[:, at].mean():.3f}"
            for name, theirs in areas.items():
                lead = mean_of((ours - theirs)[:, at].tolist())
                row[f"Lead over {name}"] = f"{lead.value:.3f} ± {lead.standard_error:.3f}"
            yield row


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    table = {"populations": populations, "one-model": one_model}[sys.argv[1]]
    record(f"fingerprint-{sys.argv[1]}", "fingerprint", list(table(Path(sys.argv[2]))))
