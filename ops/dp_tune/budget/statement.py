"""The privacy statement: what is guaranteed, and on what assumptions."""

from dataclasses import asdict
from typing import Any

from tllm.ops.dp_tune.budget.accounting import spent
from tllm.ops.dp_tune.budget.allowance import Allowance
from tllm.ops.dp_tune.budget.ledger import Ledger

STATEMENT_VERSION = 1
_ASSUMPTIONS = (
    "Neighbouring data sets differ by adding or removing one {unit}.",
    "The number of {unit}s, the list of labels and the settings are public.",
    "The starting model, and any evaluation or proxy rows, are public and hold none of this data.",
    "Epsilon covers every run in these ledgers, and no other use of the data.",
    "The machine is trusted. Running time and memory use are not protected.",
    "Noise is drawn in floating point, which the proof does not model.",
)
_NOT_PRIVATE = "NOT PRIVATE: sampling and noise came from a seed, so they can be undone."


def statement(ledger: Ledger, allowance: Allowance, units: int, steps: int) -> dict[str, Any]:
    """`steps` are those in the weights. ε is the whole ledger's, which may hold more."""
    step, unit, epsilon = allowance.step, ledger.header.unit, spent(ledger.charges, allowance.delta)
    assumptions = [sentence.format(unit=unit) for sentence in _ASSUMPTIONS]
    return {
        "format_version": STATEMENT_VERSION,
        "private": step.private,
        "unit": unit,
        "units": units,
        "epsilon": epsilon if step.private else None,
        "nominal_epsilon": epsilon,
        "delta": allowance.delta,
        "sample_rate": step.sample_rate,
        "noise_multiplier": step.noise_multiplier,
        "steps": steps,
        "accountant": "privacy loss distributions, for the Poisson-sampled Gaussian mechanism",
        "ledger_id": ledger.header.id,
        "charges": list(map(asdict, ledger.charges)),
        "charges_by_ledger": {
            name: list(map(asdict, charges)) for name, charges in ledger.charges_by_ledger.items()
        },
        "assumptions": assumptions if step.private else [_NOT_PRIVATE],
    }
