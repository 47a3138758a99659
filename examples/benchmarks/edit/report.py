"""Gather runs into edit.json, edit.md and edit.png: edit.report FOLDER RUN.json ..."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tables import markdown

Run = dict[str, Any]
RATES = ("efficacy", "paraphrase", "prefix", "prefix_200", "locality")
STAGES = ("statistics", "decoys", "targets", "write", "finish", "evaluate")


def stage_seconds(run: Run, stage: str) -> float:
    return float(run["stages"].get(stage, {}).get("seconds", 0))


def cells(run: Run) -> dict[str, str]:
    metrics = run["metrics"]
    once = run["stages"]["statistics"]  # cached for later runs, so left out of the totals
    scores = (
        *RATES,
        "first_token_locality",
        "same_subject",
        "perplexity_ratio",
        "dolly_perplexity_ratio",
    )
    rate = run["target_flops"] / stage_seconds(run, "targets") / run["product_flops_per_second"]
    return {
        "run": run["run"],
        **{name: "-" if metrics[name] is None else f"{metrics[name]:.3f}" for name in scores},
        **{stage: f"{stage_seconds(run, stage):.0f}" for stage in STAGES},
        "seconds": f"{run['seconds'] - once['seconds']:.0f}",
        "CPU s/fact": f"{(run['cpu_seconds'] - once['cpu_seconds']) / metrics['facts']:.2f}",
        "GiB": f"{run['peak_memory_bytes'] / 2**30:.2f}",
        "share of product rate": f"{rate:.2f}",
    }


def plot(runs: list[Run]) -> Figure:
    figure = Figure(figsize=(14, 1.5 + 0.35 * len(runs)), layout="constrained")
    quality, harm, cost = figure.subplots(1, 3, sharey=True, width_ratios=[3, 1.5, 3])
    names = [run["run"] for run in runs]
    for rate, marker in zip(RATES, "os^vD", strict=True):
        quality.plot([run["metrics"][rate] for run in runs], names, marker, label=rate)
    harm.barh(names, [run["metrics"]["perplexity_ratio"] - 1 for run in runs], left=1, color="grey")
    spent = [0.0] * len(runs)
    for stage in STAGES:
        each = [stage_seconds(run, stage) / run["metrics"]["facts"] for run in runs]
        cost.barh(names, each, left=spent, label=stage)
        spent = [a + b for a, b in zip(spent, each, strict=True)]
    labels = ("share of prompts", "perplexity ratio", "seconds a fact")
    for axes, label in zip((quality, harm, cost), labels, strict=True):
        axes.set_xlabel(label)
        axes.grid(alpha=0.3)
    for axes in (quality, cost):
        axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    quality.invert_yaxis()
    return figure


def main(folder: Path, files: list[Path]) -> None:
    runs = [json.loads(file.read_text()) for file in files]
    (folder / "edit.json").write_text(json.dumps(runs, indent=2) + "\n")
    (folder / "edit.md").write_text(markdown(list(map(cells, runs))))
    plot(runs).savefig(folder / "edit.png", dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
