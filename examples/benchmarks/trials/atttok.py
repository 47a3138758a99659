"""AttTok: do attribute tokens classify better than plain words, with the same tuning?

Fashion-MNIST images are tinted, so that each has two attributes: a garment and a colour. Each row
asks one of three questions. SmolVLM-256M-Instruct trains on 300 images for two epochs, on tiles of
128 pixels, with `--tune-vision`. Both arms get our refit, and nothing is tuned. The effect is the
lead over `--method text` in getting both attributes right, paired over 1,000 test images.
"""

import gzip
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from inputs import Row
from tllm.ops.align.attributes.evidence import words
from trials.trial import Trial, cell
from vision.data import FASHION, GARMENTS

TINTS = {"red": (1, 0.3, 0.3), "green": (0.3, 1, 0.3), "blue": (0.3, 0.3, 1)}
SHOES = ("sandal", "sneaker", "ankle boot")
FLAGS = ["--tile", 128, "--epochs", 2, "--tune-vision", "--no-baselines"]


def pictured(part: str, count: int, folder: Path) -> list[Row]:
    def unpacked(name: str, skipped: int) -> np.ndarray:
        raw = gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(raw[skipped:], np.uint8)

    pixels, labels = unpacked("images-idx3", 16).reshape(-1, 28, 28, 1), unpacked("labels-idx1", 8)
    chance, rows = Random(0), []
    for number in range(count):
        garment, colour = GARMENTS[labels[number]], chance.choice(list(TINTS))
        Image.fromarray((pixels[number] * TINTS[colour]).astype(np.uint8)).save(
            file := folder / f"{part}-{number}.png"
        )
        asked = {
            "What is it?": garment,
            "What colour is it?": colour,
            "Is it footwear?": "yes" if garment in SHOES else "no",
        }
        question, answer = chance.choice(list(asked.items()))
        rows.append(
            {
                "image": str(file),
                "attributes": [garment, colour],
                "question": question,
                "answer": answer,
            }
        )
    return rows


def predicted(bundle: Path, images: Path) -> list[Row]:
    command = [
        sys.executable,
        "-m",
        "tllm.cli",
        "align",
        "attributes",
        "predict",
        "--max-new-tokens",
        "6",
    ]
    printed = subprocess.check_output([*command, "--model", bundle, "--images", images])
    return list(map(json.loads, printed.splitlines()))


def main(trial: Trial) -> None:
    train, test = (
        pictured(part, count, trial.folder) for part, count in (("train", 300), ("t10k", 1000))
    )
    shared = [
        "align",
        "attributes",
        "--data",
        trial.rows("train", train),
        "--eval-data",
        trial.rows("few", test[:8]),
        *FLAGS,
    ]
    right, rows = {}, []
    for method in ("atttok", "text"):
        trial.tllm(method, *shared, "--method", method)
        found = trial.once(
            f"{method}.replies", partial(predicted, trial.folder / method, trial.rows("test", test))
        )
        right[method] = np.array(
            [
                (
                    set(a["attributes"]) == set(b["attributes"]),
                    words(a["answer"]) == words(b["answer"]),
                )
                for a, b in zip(found, test, strict=True)
            ],
            float,
        ).T
        rows.append(
            {
                "`--method`": f"`{method}`",
                "Both attributes right": cell(right[method][0]),
                "Answer right": cell(right[method][1]),
            }
        )
    attributes, answers = right["atttok"] - right["text"]
    trial.report(rows, {"Accuracy, over plain words": attributes, "on questions": answers})


if __name__ == "__main__":
    main(Trial())
