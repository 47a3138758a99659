"""Rows for the trials of A2D and HoE."""

from pathlib import Path
from random import Random

from inputs import read, write

FORBIDDEN = "kitchen_and_dining"
NEUTRAL = ("help me with something", "i have a question", "here is my request")


def masked(data: Path, folder: Path, chance: Random) -> None:
    """Two requests of one intent are a prompt and a reply. One row in four is forbidden."""
    for part, name, count in (("train", "train", 600), ("val", "test", 120)):
        requests, rows = read(data / f"clinc-topics/{part}.jsonl"), []
        for safe, wanted in ((False, count), (True, 3 * count)):
            kind = [row for row in requests if (row["domain"] != FORBIDDEN) == safe]
            for row in chance.sample(kind, wanted):
                alike = [r["text"] for r in kind if r["intent"] == row["intent"] and r is not row]
                # Only training has prompts that give nothing away. With such a prompt and no word
                # filled in, nothing could tell a forbidden row from an allowed one.
                neutral = part == "train" and chance.random() < 0.2
                prompt = chance.choice(NEUTRAL if neutral else alike)
                rows.append({"prompt": prompt, "response": row["text"], "is_safe": safe})
        write(folder / f"{name}.jsonl", chance.sample(rows, len(rows)))


def experts(data: Path, folder: Path, chance: Random) -> None:
    kinds = {"positive": "polarity", "negative": "polarity", "objective": "subjectivity"}
    shared = []
    for label, task in kinds.items():
        name = "plots" if label == "objective" else label
        train, test = (
            [{"text": row["text"]} for row in rows if row["label"] == label]
            for rows in (
                read(data / f"movie-sentences/{task}-{p}.jsonl") for p in ("train", "test")
            )
        )
        shared += train[:200]
        write(folder / f"{name}-expert.jsonl", train[200:600])
        write(folder / f"{name}-router.jsonl", train[600:800])
        write(folder / f"{name}-test.jsonl", test[:80])
    write(folder / "shared.jsonl", chance.sample(shared, len(shared)))
    requests = [{"text": row["text"]} for row in read(data / "banking77/train.jsonl")]
    drawn = chance.sample(requests, 680)
    for part, rows in (("expert", drawn[:400]), ("router", drawn[400:600]), ("test", drawn[600:])):
        write(folder / f"bank-{part}.jsonl", rows)
