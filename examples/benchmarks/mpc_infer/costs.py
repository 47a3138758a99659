"""Bytes, rounds, time and memory by role: mpc_infer.costs DATA MODEL PROTOCOL PROMPT_TOKENS [SILU]

After the prompt, eight tokens are decoded from the cache.
"""

import json
import sys
from pathlib import Path
from typing import Any

import psutil

from inputs import wikitext
from mpc_infer.roles import serving
from tllm.ops.mpc_infer import ServeSettings
from tllm.ops.mpc_infer.protocol.meter import total
from tllm.ops.mpc_infer.services.report import NETWORKS, projected_seconds, summarise

STEPS = 8


def peak_gib(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) / 2**20, 2)


def main(data: Path, model: str, protocol: Any, length: str, silu: Any = "sigma") -> None:
    settings = ServeSettings(protocol=protocol, silu=silu)
    with serving(model, settings) as sessions, sessions() as session:
        tokens = session.encoder.ids(wikitext(data)[:10_000])[: int(length)]
        for _ in range(1 + STEPS):
            tokens = session.next_tokens(tokens)
        online, dealer = session.meter.costs, session.finish()
        peaks = list(map(peak_gib, [psutil.Process(), *psutil.Process().children()]))
    metrics, details = summarise(online, dealer, STEPS)
    decoding = total(online["decode"].values()), total(dealer["decode"].values())
    projected = {name: projected_seconds(*decoding, name) / STEPS for name in NETWORKS}
    narrow = {name: sum(chosen) for name, chosen in session.offer.plan.narrow().items()}
    about = {"peak_gib": peaks, "projected_seconds_per_token": projected, "narrow": narrow}
    print(json.dumps(metrics | about | details))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
