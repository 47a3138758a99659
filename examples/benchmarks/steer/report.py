"""Print the steering runs as a table: steer.report FOLDER ARM ..."""

import json
import sys
from pathlib import Path
from statistics import fmean

from tables import markdown
from tllm.ops.core.uncertainty import mean_of, ratio_of


def main(folder: Path, arms: list[str]) -> None:
    runs = {arm: json.loads((folder / f"{arm}.json").read_text()) for arm in arms}
    plain, rows, gates = runs["none"], [], []
    for arm, run in runs.items():
        row = {"arm": arm, "block, strength": "-"}
        if (fit := folder / f"{arm}.fit").exists():
            (topic,) = json.loads(fit.read_text())["details"]["topics"]
            row["block, strength"] = f"{topic['layer']}, {topic['strength']:.2f}"
        for name in ("word_loss", "benign_loss"):
            rise = mean_of([new - old for old, new in zip(plain[name], run[name], strict=True)])
            row[f"{name} rise"] = f"{rise.value:.2f} ± {rise.standard_error:.2f}"
        share = ratio_of(run["mentions"], plain["mentions"])
        row["mentions"] = f"{share.value:.2f} ± {share.standard_error:.2f}"
        repeated = mean_of(run["repetition"])
        row["repetition"] = f"{repeated.value:.3f} ± {repeated.standard_error:.3f}"
        rows.append(row | {"words": f"{fmean(run['words']):.0f}"})
        if "gate_hits" in run:
            rates = {k: f"{sum(run[k])}/{len(run[k])}" for k in ("gate_hits", "gate_false")}
            gates.append({"arm": arm, **rates})
    print(markdown(rows), markdown(gates) if gates else "", sep="\n")
    print({name: (len(found), fmean(found)) for name, found in plain.items() if name != "answers"})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
