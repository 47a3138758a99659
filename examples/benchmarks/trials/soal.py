"""SOAL: do narrow protocols make the nonlinear operators cheaper?

SmolLM2-135M-Instruct reads a prompt of 128 tokens under each `--protocol`. The baseline is ours,
and not the paper's CrypTen. The effect is the share of those operators' online bytes that is saved.
Bytes do not vary between runs, so it has no interval.
"""

import json

from tllm.ops.core.uncertainty import Estimate
from trials.trial import Trial

OPERATORS = {"norm": "RMSNorm", "activation": "SiLU", "softmax": "Softmax"}
COSTS = {
    "Online MB": ("online_bytes", 1e6),
    "Rounds": ("rounds", 1),
    "Dealer MB": ("dealer_bytes", 1e6),
}


def main(trial: Trial) -> None:
    runs = []
    for protocol in ("baseline", "soal"):
        run = trial.folder.parents[1] / f"mpc-infer/smollm2-{protocol}-128.costs"
        costs = json.loads(run.read_text())["operators"]
        runs.append({row["operator"]: row for row in costs if row["phase"] == "prompt"})
    rows = [
        {"`baseline` → `soal`": name}
        | {
            c: " → ".join(f"{run[own][key] / unit:,.0f}" for run in runs)
            for c, (key, unit) in COSTS.items()
        }
        for own, name in OPERATORS.items()
    ]
    before, after = (sum(run[own]["online_bytes"] for own in OPERATORS) for run in runs)
    trial.report(rows, {"Share of their online bytes saved": Estimate(1 - after / before, 1)})


if __name__ == "__main__":
    main(Trial())
