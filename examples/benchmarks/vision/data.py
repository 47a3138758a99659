"""Images for the vision benchmarks: vision.data fashion|retina|stamps DATA FOLDER

Fashion-MNIST and the stamps come from Debian's dataset-fashion-mnist and tuxpaint-stamps-default.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from inputs import read, write

FASHION = Path("/usr/share/datasets/fashion-mnist")
STAMPS = Path("/usr/share/tuxpaint/stamps")
GARMENTS = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag"]
GARMENTS += ["ankle boot"]
GRADES = ["none", "mild", "moderate", "severe", "proliferative"]


def save(
    folder: Path, name: str, pixels: list, labels: list[str], most: int, question: str
) -> None:
    """At most `most` images of each label."""
    rows = []
    (folder / name).mkdir(exist_ok=True)
    for number, (values, label) in enumerate(zip(pixels, labels, strict=True)):
        if sum(row["label"] == label for row in rows) < most:
            Image.fromarray(values).save(folder / (file := f"{name}/{number}.png"))
            rows.append({"image": file, "label": label, "question": question})
    write(folder / f"{name}.jsonl", rows)


def fashion(_: Path, folder: Path) -> None:
    def unpacked(name: str, skipped: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION / name).read_bytes())[skipped:], np.uint8)

    for part, name, most in (("train", "choose", 10), ("train", "train", 30), ("t10k", "test", 20)):
        pixels = unpacked(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)[:1000]
        labels = [GARMENTS[n] for n in unpacked(f"{part}-labels-idx1-ubyte.gz", 8)[:1000]]
        save(folder, name, list(pixels), labels, most, "What is it?")


def retina(data: Path, folder: Path) -> None:
    for part, most in (("train", 1080), ("test", 200)):
        rows = read(data / f"retinamnist/{part}.jsonl.gz")
        pixels = [np.frombuffer(bytes.fromhex(r["rgb28_hex"]), np.uint8) for r in rows]
        labels = [GRADES[row["grade"]] for row in rows]
        shaped = [values.reshape(28, 28, 3) for values in pixels]
        save(folder, part, shaped, labels, most, "Retinopathy grade?")


def stamps(_: Path, folder: Path) -> None:
    rows = {}
    for picture in sorted(STAMPS.rglob("*.png")):
        caption = picture.with_suffix(".txt")
        if caption.exists() and picture.relative_to(STAMPS).parts[0] not in {"symbols", "people"}:
            text = caption.read_text().partition("\n")[0].strip()
            rows.setdefault(text, {"image": str(picture), "text": text})
    write(folder / "pairs.jsonl", [row for text, row in rows.items() if text])


if __name__ == "__main__":
    folder = Path(sys.argv[3])
    folder.mkdir(parents=True, exist_ok=True)
    {"fashion": fashion, "retina": retina, "stamps": stamps}[sys.argv[1]](Path(sys.argv[2]), folder)
