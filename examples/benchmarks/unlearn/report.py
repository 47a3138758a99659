"""Print the unlearning runs as two tables: unlearn.report FOLDER METHOD ..."""

import json
import sys
from pathlib import Path
from typing import Any

from tables import markdown

Result = dict[str, Any]
OUTCOME = ("forget_probability", "forget_probability_max", "retain_kept", "perplexity_ratio")
ROBUSTNESS = (
    "forget_probability",
    "paraphrased_forget_probability",
    "int4_forget_probability",
    "relearn_unseen_probability",
    "mia_min_k",
)


def figure(result: Result, name: str) -> str:
    value = result["metrics"][name]
    error = result["details"]["uncertainty"].get(name, {}).get("standard_error")
    return "-" if value is None else f"{value:.3g}" + (f" ± {error:.2f}" if error else "")


def outcome(result: Result) -> dict[str, str]:
    details = result["details"]
    log = list(map(json.loads, Path(details["log"]).read_text().splitlines()))
    return {
        "stopped": f"{details['stopped']}, step {details['kept_step']}",
        **{name: figure(result, name) for name in OUTCOME},
        "repair steps": str(sum("forget_loss" not in row for row in log)),
        "GiB": f"{details['peak_memory_bytes'] / 2**30:.1f}",
    }


def main(folder: Path, methods: list[str]) -> None:
    def read(name: str) -> Result:
        result: Result = json.loads((folder / f"{name}.json").read_text())
        return result

    print(markdown([{"method": method, **outcome(read(method))} for method in methods]))
    scored = {name: read(f"{name}-eval") for name in ("taught", "reference", *methods)}
    rows = [{"model": n, **{k: figure(r, k) for k in ROBUSTNESS}} for n, r in scored.items()]
    print(markdown(rows), end="")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
