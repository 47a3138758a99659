"""Print the steering runs as a table: steer.report FOLDER ARM ..."""

import json
import sys
from pathlib import Path
from statistics import fmean

from tables import markdown, record
from tllm.ops.core.uncertainty import mean_of, ratio_of

TITLES = {
    "natural": "`natural` (default)",
    "random": "A random vector as long as PCMS's",
    "system": "A system prompt",
    "strong": "`natural --budget 0.16`",
    "gated": "`natural --gate`",
}
RISES = {"word_loss": "Word loss rise", "benign_loss": "Benign loss rise"}


def main(folder: Path, arms: list[str]) -> None:
    runs = {arm: json.loads((folder / f"{arm}.json").read_text()) for arm in arms}
    plain, rows, gates = runs["none"], [], []
    for arm, run in list(runs.items())[1:]:
        row = {"": TITLES.get(arm, f"`{arm}`"), "Block, strength": ""}
        if (fit := folder / f"{arm}.fit").exists():
            (topic,) = json.loads(fit.read_text())["details"]["topics"]
            row["Block, strength"] = f"{topic['layer']}, {topic['strength']:.2f}"
        for name, title in RISES.items():
            rise = mean_of([new - old for old, new in zip(plain[name], run[name], strict=True)])
            row[title] = f"{rise.value:.2f} ± {rise.standard_error:.2f}"
        share = ratio_of(run["mentions"], plain["mentions"])
        row["Mentions left"] = f"{share.value:.2f} ± {share.standard_error:.2f}"
        rows.append(row | {"Repetition": f"{fmean(run['repetition']):.3f}"})
        if "gate_hits" in run:
            rates = {k: f"{sum(run[k])}/{len(run[k])}" for k in ("gate_hits", "gate_false")}
            gates.append({"arm": arm, **rates})
    record("steer-methods", "steer", rows)
    print(markdown(gates) if gates else "")
    print({name: (len(found), fmean(found)) for name, found in plain.items() if name != "answers"})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
