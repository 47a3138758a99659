"""CS-Aligner: does the Cauchy-Schwarz divergence bring the two distributions together?

DINOv2-small and MiniLM embed Tux Paint's stamps and their captions. Each of ten random splits has
50 pairs, 340 images and texts that are not paired, and about 100 pairs to test on. Every arm has
the default steps and rate, and nothing is tuned. The effect is the fall in held-out divergence from
InfoNCE's, paired by split. The splits share their stamps, so the interval covers the luck of the
split alone. The mean shift uses the unpaired items too.
"""

from random import Random

import numpy as np
import torch

from tllm.ops.align.modalities import adapters, inputs
from tllm.ops.align.modalities.adapters import PairedItems
from tllm.ops.align.modalities.encoders import FrozenEncoder
from tllm.ops.align.modalities.fitting import measure
from tllm.ops.align.modalities.settings import (
    DEFAULT_IMAGE_MODEL,
    DEFAULT_TEXT_MODEL,
    ModalitySettings,
)
from tllm.ops.core.uncertainty import values
from trials.trial import Trial, cell
from vision.data import stamps

PAIRS, UNPAIRED, SEEDS = 50, 340, range(1, 11)
COLUMNS = {"Divergence": "divergence", "Gap": "gap", "Recall at 5": "recall_at_5"}
USUAL = ModalitySettings()


def fitted(whole: PairedItems, seed: int) -> dict[str, dict[str, float]]:
    order = Random(seed).sample(range(len(whole.images)), len(whole.images))

    def part(rows: list[int], paired: int) -> PairedItems:
        return PairedItems(
            [whole.images[r] for r in rows], [whole.texts[r] for r in rows], range(paired)
        )

    few, more = part(order[:PAIRS], PAIRS), part(order[: PAIRS + UNPAIRED], PAIRS)
    unseen, start = order[PAIRS + UNPAIRED :], adapters.untrained(few, 0, False, seed)
    plain = adapters.trained(start, few, "infonce", USUAL, seed)
    arms = {
        "`infonce`": plain,
        "`shift`": adapters.shifted(plain, more),
        "`mmd`": adapters.trained(start, more, "mmd", USUAL, seed),
        "`cs`, pairs alone": adapters.trained(start, few, "cs", USUAL, seed),
        "`cs`": adapters.trained(start, more, "cs", USUAL, seed),
        "`cs --token-weight 1`": adapters.trained(
            start, more, "cs", USUAL.replace(token_weight=1), seed
        ),
    }
    test = part(unseen, len(unseen))
    return {name: values(measure(adapter, test, USUAL.sigma)) for name, adapter in arms.items()}


def main(trial: Trial) -> None:
    stamps(trial.data, trial.folder)
    pictures, captions = zip(*inputs.read_captioned(trial.folder / "pairs.jsonl"), strict=True)
    sees, reads = (
        FrozenEncoder(inputs.open_encoder(name, side), torch.device("cpu"), tokens=True)
        for name, side in ((DEFAULT_IMAGE_MODEL, "image"), (DEFAULT_TEXT_MODEL, "text"))
    )
    whole = PairedItems(sees.images(pictures), reads.texts(captions), [])
    runs = [fitted(whole, seed) for seed in SEEDS]

    def over(arm: str, metric: str) -> np.ndarray:
        return np.array([run[arm][metric] for run in runs])

    rows = [
        {"`--method`": arm} | {c: cell(over(arm, m)) for c, m in COLUMNS.items()} for arm in runs[0]
    ]
    leads = {
        "Divergence, below InfoNCE's": over("`infonce`", "divergence") - over("`cs`", "divergence"),
        "below a mean shift's": over("`shift`", "divergence") - over("`cs`", "divergence"),
        "recall at 5, over InfoNCE's": over("`cs`", "recall_at_5")
        - over("`infonce`", "recall_at_5"),
    }
    trial.report(rows, leads, SEEDS)


if __name__ == "__main__":
    main(Trial())
