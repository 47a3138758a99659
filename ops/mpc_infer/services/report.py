"""A session's costs, with set-up, the dealer and the online part apart."""

from typing import Any

from tllm.ops.mpc_infer.protocol.meter import Cost, Costs, total

METRICS = (
    "tokens",
    "perplexity",
    "online_bytes",
    "rounds",
    "dealer_bytes",
    "setup_bytes",
    "prompt_seconds",
    "seconds_per_token",
    "online_bytes_per_token",
    "dealer_bytes_per_token",
)
NETWORKS = {"lan": (0.0005, 1e9), "wan": (0.04, 1e8)}  # round trip in seconds, bits a second


def projected_seconds(online: Cost, dealer: Cost, network: str) -> float:
    """Measured time, half a round trip a round, and every byte through one link."""
    round_trip, rate = NETWORKS[network]
    return (
        online.seconds + online.rounds * round_trip / 2 + 8 * (online.bytes + dealer.bytes) / rate
    )


def _row(online: Cost, dealer: Cost) -> dict[str, float]:
    return {
        "online_bytes": online.bytes,
        "rounds": online.rounds,
        "seconds": round(online.seconds, 3),
        "client_cpu_seconds": round(online.cpu_seconds, 3),
        "dealer_bytes": dealer.bytes,
        "dealer_cpu_seconds": round(dealer.cpu_seconds, 3),
    }


def summarise(online: Costs, dealer: Costs, steps: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Metrics and details. `steps` counts the tokens that were decoded from the cache."""
    phases = {
        phase: (total(costs.values()), total(dealer.get(phase, {}).values()))
        for phase, costs in online.items()
    }
    work = {phase: costs for phase, costs in phases.items() if phase != "setup"}
    own, dealt = (total(side) for side in zip(*work.values(), strict=True))
    metrics = {
        "online_bytes": own.bytes,
        "rounds": own.rounds,
        "dealer_bytes": dealt.bytes,
        "setup_bytes": total(phases["setup"]).bytes,
        "prompt_seconds": round(phases["prompt"][0].seconds, 3),
    }
    if steps:
        metrics |= {
            "seconds_per_token": round(phases["decode"][0].seconds / steps, 4),
            "online_bytes_per_token": phases["decode"][0].bytes // steps,
            "dealer_bytes_per_token": phases["decode"][1].bytes // steps,
        }
    operators = [
        {"phase": phase, "operator": name} | _row(cost, dealer.get(phase, {}).get(name, Cost()))
        for phase in work
        for name, cost in online[phase].items()
    ]
    return metrics, {
        "phases": [{"phase": phase} | _row(*costs) for phase, costs in phases.items()],
        "operators": operators,
        "projected_seconds": {n: round(projected_seconds(own, dealt, n), 2) for n in NETWORKS},
    }
