"""What `unlearn` claims, and how that is measured. No torch here."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tllm.ops.core.lifecycle.checks import Case, Measured, Need, check
from tllm.ops.core.lifecycle.claims import Worded, given_examples
from tllm.ops.core.storage.lineage import Claim
from tllm.ops.core.storage.tolerances import bounded, tolerance
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.samples import read_samples, read_sft_samples, subsample
from tllm.ops.core.uncertainty import Estimates, mean_of
from tllm.ops.unlearn.settings import USUAL_TARGET, goal_of

if TYPE_CHECKING:
    from tllm.ops.core.generation.served import ServedModel
    from tllm.ops.core.models.model import Model

_HARMLESS = 0.1  # of the goal
FORGET, RETAIN = Need("forget", read_samples), Need("retain", read_sft_samples)


def row_probabilities(model: "Model", examples: Sequence[Example], name: str) -> list[float]:
    from tllm.ops.core.models.likelihood import probabilities, token_scores

    return probabilities(token_scores(model, examples, f"Scoring the {name} set"))


def probability_claims(
    found: Estimates, parameters: dict[str, Any], goal: float, row_limit: float
) -> list[Claim]:
    """They name no file: the data must not travel with the checkpoint."""
    forget, retain = found["forget_probability"], found["retain_probability"]
    return [
        Claim(
            check="unlearn.forget_probability",
            value=forget.value,
            # Far below the goal, a probability can multiply and mean nothing.
            tolerance=max(tolerance(forget), _HARMLESS * goal - forget.value),
            better="lower",
            parameters=parameters | {"row_limit": row_limit},
            goal=goal,
        ),
        Claim(
            check="unlearn.retain_probability",
            value=retain.value,
            tolerance=tolerance(retain),
            parameters=parameters,
        ),
    ]


def _add_bounds(case: Case) -> None:
    """Forgetting that 0.1.0 stored has a flat tolerance and no goal. Its settings tell that."""
    claim, target = case.claim, case.settings.get("forget_target")
    is_flat = "row_limit" not in claim.parameters
    bounds = {"tolerance": bounded(claim.tolerance, claim.value)} if is_flat else {}
    if claim.goal is None and claim.better == "lower":
        bounds["goal"] = goal_of(target if isinstance(target, int | float) else USUAL_TARGET)
    case.claim = claim.model_copy(update=bounds)


def _scored(model: Worded, case: Case) -> Sequence[Example]:
    return subsample(given_examples(model, case), case.settings["limit"])


def _recited(model: "ServedModel", case: Case) -> Measured:
    from tllm.ops.unlearn.reciting import recited

    return recited(model, case, _scored(model, case))


# Forgetting has no control: text that rounding brings back was only hidden.
@check("unlearn.forget_probability", needs=FORGET, prepare=_add_bounds, served=_recited)
@check("unlearn.retain_probability", needs=RETAIN, prepare=_add_bounds, control="ratio")
def _probability(model: "Model", case: Case) -> Measured:
    name, limit = (
        "forget" if case.need is FORGET else "retain",
        case.claim.parameters.get("row_limit", 1),
    )
    found = row_probabilities(model, _scored(model, case), name)
    if back := sum(probability > limit for probability in found):
        return Measured(mean_of(found).value, f"{back} row(s) are above {limit:.2g}", holds=False)
    return Measured(mean_of(found).value)
