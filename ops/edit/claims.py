"""What an edit claims. `scoring/stored.py` measures it again. No torch here."""

from statistics import fmean
from typing import TYPE_CHECKING, get_args

from tllm.ops.core.lifecycle.checks import Case, Measured, check
from tllm.ops.core.lifecycle.claims import TEXT
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.storage.tolerances import rate_tolerance
from tllm.ops.edit.history import FACTS_VERSION
from tllm.ops.edit.scoring.probes import RATES, Asking

if TYPE_CHECKING:
    from tllm.ops.core.generation.served import ServedModel
    from tllm.ops.core.models.model import Model

EFFICACY_GOAL = 0.95
_NO_TOKENS = "replies are text, and do not show which token came first"


def rate_claims(
    trials: dict[str, list[bool]], facts: str, text: dict[str, str], *, banked: bool = False
) -> list[Claim]:
    """`facts` and `text` name the stored files. If `banked`, the first lists units."""
    return [
        Claim(
            check=f"edit.{name}",
            value=fmean(flags),
            tolerance=rate_tolerance(fmean(flags), len(flags)),
            better="lower" if name.startswith("leaks") else "higher",
            files={"facts": facts} | (text if name == "prefix" else {}),
            parameters={"facts_version": FACTS_VERSION} | ({"banked": True} if banked else {}),
            goal=EFFICACY_GOAL if name == "efficacy" else None,
        )
        for name, flags in trials.items()
        if flags
    ]


def _rate(model: "Model | ServedModel", case: Case) -> Measured:
    from tllm.ops.edit.scoring.stored import measure_rate

    return measure_rate(model, case)


for _name in RATES:
    check(
        f"edit.{_name}",
        needs=TEXT if _name == "prefix" else None,
        kept="text",
        control=None if _name in get_args(Asking) else "difference",
        served=_NO_TOKENS if _name == "first_token_locality" else _rate,
    )(_rate)
