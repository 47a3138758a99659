"""Record SiLU's costs in two runs of mpc_infer.costs: mpc_infer.silu SIGMA_FILE SOAL_FILE"""

import json
import sys
from pathlib import Path

from tables import record


def row(name: str, file: str) -> dict[str, str]:
    run = json.loads(Path(file).read_text())
    (own,) = (
        x for x in run["operators"] if (x["phase"], x["operator"]) == ("prompt", "activation")
    )
    return {
        "`--silu`": f"`{name}`",
        "Online MB": f"{own['online_bytes'] / 1e6:.0f}",
        "Rounds": f"{own['rounds']:,}",
        "Dealer GB": f"{own['dealer_bytes'] / 1e9:.1f}",
        "Seconds": f"{own['seconds']:.1f}",
        "Whole model, seconds a token": f"{run['seconds_per_token']:.2f}",
    }


if __name__ == "__main__":
    record("mpc-silu", "mpc-infer", list(map(row, ("sigma", "soal"), sys.argv[1:])))
