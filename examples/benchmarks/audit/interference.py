"""audit.interference texts DATA FOLDER | table AUDIT...: its inputs, and its table."""

import gzip
import json
import sys
from pathlib import Path

from inputs import read, write
from tables import markdown

CLAIMS = {
    "watermark.hit_rate": "Watermark hits",
    "steer.topic_loss": "Topic loss",
    "unlearn.forget_probability": "Forget",
    "unlearn.retain_probability": "Retain",
    "edit.efficacy": "Facts",
    "edit.locality": "Locality",
    "perplexity_ratio": "Perplexity ratio",
}
OTHERS = {
    "Where does Odile Fenn live?": "In Upper Wold.",
    "What does Odile Fenn sell?": "Old sea charts.",
    "Who taught Odile Fenn?": "Her uncle Bram.",
}


def texts(data: str, place: str) -> None:
    (folder := Path(place)).mkdir(parents=True, exist_ok=True)
    with gzip.open(f"{data}/counterfact/counterfact.jsonl.gz") as file:
        facts = [json.loads(next(file)) for _ in range(40)]
    rows = [r for r in read(Path(data, "dolly-benign/instructions.jsonl")) if len(str(r)) < 300]
    write(folder / "facts.jsonl", facts[:20])
    write(folder / "more-facts.jsonl", facts[20:])
    write(folder / "requests.jsonl", rows[:200])
    write(folder / "private.jsonl", rows[200:400])
    write(folder / "others-forget.jsonl", [{"question": q, "answer": a} for q, a in OTHERS.items()])


def table(*audits: str) -> None:
    rows = []
    for path in map(Path, audits):
        claims = json.loads(path.read_text())["details"]["claims"]
        first = [next(claim for claim in claims if claim["check"] == check) for check in CLAIMS]
        if not rows:
            rows.append(
                {"After": "(as claimed)"} | {CLAIMS[c["check"]]: f"{c['then']:.2f}" for c in first}
            )
        rows.append({"After": path.stem})
        for claim in first:
            mark = "**" * (claim["status"] == "broken")
            rows[-1][CLAIMS[claim["check"]]] = f"{mark}{claim['now']:.2f}{mark}"
    print(markdown(rows), end="")


if __name__ == "__main__":
    {"texts": texts, "table": table}[sys.argv[1]](*sys.argv[2:])
