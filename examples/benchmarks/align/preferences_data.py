"""Rankings for the preferences benchmark: align.preferences_data DATA FOLDER"""

import sys
from pathlib import Path

import numpy as np

from inputs import write

data, folder = map(Path, sys.argv[1:])
folder.mkdir(parents=True, exist_ok=True)

systems, *segments = (data / "wmt20-mqm-scores/ende.csv").read_text().splitlines()
for part in ("train", "test"):
    own = [row for row in segments if (int(row.split(",")[0]) <= 700) == (part == "train")]
    (folder / f"translations-{part}.csv").write_text("\n".join([systems, *own]))

# A million triples of 100 items, whose utilities have five common factors.
chance, people = np.random.default_rng(0), 10**6
means, factors = chance.normal(size=100) / 2, chance.normal(size=(100, 5)) / 3
shown = np.concatenate(
    [chance.random((people // 10, 100)).argpartition(3)[:, :3] for _ in range(10)]
)
common = np.einsum("pif,pf->pi", factors[shown], chance.normal(size=(people, 5)))
order = (-means[shown] - common - 0.7 * chance.normal(size=shown.shape)).argsort(1)
write(
    folder / "large.jsonl", [{"ranking": r} for r in np.take_along_axis(shown, order, 1).tolist()]
)
