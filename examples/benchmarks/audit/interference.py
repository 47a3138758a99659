"""audit.interference texts DATA FOLDER | table REPAIR...: its inputs, and its table."""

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


def _cell(claim: dict) -> str:
    """The value after the operation and, if a repair trained, after that too."""
    if claim["now"] is None:
        return claim["status"]
    mark = "**" * (claim["status"] == "broken")
    before, now = f"{claim['before']:.2f}", f"{claim['now']:.2f}"
    return mark + (now if before == now else f"{before} → {now}") + mark


def table(*repairs: str) -> None:
    rows = []
    for path in map(Path, repairs):
        result = json.loads(path.read_text())
        claims, metrics = result["details"]["claims"], result["metrics"]
        first = {
            name: next(c for c in claims if c["check"] == check) for check, name in CLAIMS.items()
        }
        if not rows:
            claimed = {name: f"{claim['then']:.2f}" for name, claim in first.items()}
            rows.append({"After": "(as claimed)", **claimed, "Broken": "", "Steps": ""})
        counts = {
            "Broken": f"{metrics['broken_before']} → {metrics['broken']}",
            "Steps": str(metrics["steps"]),
        }
        rows.append({"After": path.stem} | {name: _cell(c) for name, c in first.items()} | counts)
    print(markdown(rows), end="")


if __name__ == "__main__":
    {"texts": texts, "table": table}[sys.argv[1]](*sys.argv[2:])
