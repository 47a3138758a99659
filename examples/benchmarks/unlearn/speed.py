"""Time steps of PRISM and NPO on the same batches: unlearn.speed FOLDER

The rate is tiny, so that no run stops early or falls into repair steps.
"""

import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from inputs import read
from tllm.ops.unlearn import RunOptions, TrainSettings, UnlearnSettings, unlearn
from tllm.ops.unlearn.settings import MethodName

STEPS, ROWS = 9, 16


def seconds(folder: Path, method: MethodName, text_weight: float | None) -> float:
    forget, retain = (read(folder / f"{name}.jsonl")[:ROWS] for name in ("forget", "retain"))
    with TemporaryDirectory() as scratch:
        (text := Path(scratch, "text.txt")).write_text((folder / "text.txt").read_text()[:3000])
        result = unlearn(
            forget,
            retain,
            Path(scratch, "out"),
            model=folder / "taught",
            eval_text=text,
            settings=UnlearnSettings(method=method, text_weight=text_weight),
            training=TrainSettings(steps=STEPS, lr=1e-6),
            options=RunOptions(require=("forget_probability<=1",)),
        )
        rows = Path(result.details["log"]).read_text().splitlines()
    return float(median(json.loads(row)["seconds"] for row in rows[1:]))


def main(folder: Path) -> None:
    for text_weight in (None, 0.0):
        npo, prism = seconds(folder, "npo", text_weight), seconds(folder, "prism", text_weight)
        row = {"text_weight": text_weight, "npo": npo, "prism": prism, "ratio": prism / npo}
        print(json.dumps(row))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
