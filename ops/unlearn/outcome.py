"""Whether a run met its target, and what the owner is told if it did not. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass

from tllm.ops.core.checkpoints.evidence import Row
from tllm.ops.core.lifecycle.operation import current_call
from tllm.ops.core.progress import log, warn
from tllm.ops.core.results import Requirement
from tllm.ops.core.text.examples import Example
from tllm.ops.unlearn.inputs import UnlearnInputs
from tllm.ops.unlearn.settings import goal_of

_NAMED_ROWS = 5
_RECITED = 0.5


@dataclass(frozen=True)
class Forgetting:
    request: UnlearnInputs
    target: float
    forget: Sequence[Example]
    probabilities: Sequence[float]  # of every forget row, on the saved weights

    @property
    def remembered(self) -> list[Row]:
        """The rows above the target, the likeliest first."""
        over = [(p, at) for at, p in enumerate(self.probabilities) if p > goal_of(self.target)]
        over.sort(reverse=True)
        return [{"where": self.forget[at].sample.where, "probability": p} for p, at in over]

    @property
    def _is_bounded(self) -> bool:
        """Whether the user has a bound of their own on the forgetting, which replaces ours."""
        bounded = {wanted.metric for wanted in current_call().requirements}
        return bool(bounded & {"forget_probability", "forget_probability_max", "rows_remembered"})

    @property
    def row_limit(self) -> float:
        """A row above this breaks the claim, whatever the mean. A failed run starts out so."""
        if self.remembered and not self._is_bounded:
            return goal_of(self.target)
        return max(_RECITED, 2 * max(self.probabilities))

    def goals(self) -> list[Requirement]:
        every_row = Requirement("forget_probability_max", "<=", goal_of(self.target))
        goals = [] if self._is_bounded else [every_row]
        if self.request.earlier:  # no early stopping has seen to the floor
            goals.append(Requirement("retain_kept", ">=", self.request.settings.retain_floor))
        return goals

    def explain(self, metrics: dict[str, float], stopped: str, kept_step: int) -> None:
        settings, target, remembered = self.request.settings, self.target, self.remembered
        named = [f"{row['where']} ({row['probability']:.2f})" for row in remembered[:_NAMED_ROWS]]
        short = (
            f"{len(remembered)} of {len(self.forget)} rows are above the target of {target:.3g}: "
            + "; ".join(named + ["..."] * (len(remembered) > _NAMED_ROWS))
        )
        if not remembered:
            log.info(f"Every row is at or below {target:.3g}, after step {kept_step}.")
        elif self.request.earlier:
            warn(f"{short}. Either the earlier checkpoint knows them, or other rows teach them.")
        elif stopped == "floor":
            warn(
                f"{short}. Going further put retained quality below the floor, so these are the "
                f"weights of step {kept_step}. Try more --retain data, or a lower --retain-floor."
            )
        elif stopped == "steps":
            warn(f"{short}. The steps ran out, so raise --steps.")
        else:
            warn(f"{short}. They were below it before saving, so try --margin 2.")
        kept, ratio = metrics["retain_kept"], metrics["perplexity_ratio"]
        if kept < settings.retain_floor or ratio > settings.max_perplexity_ratio:
            warn(
                "The saved weights are below the floor: retain_kept is "
                f"{kept:.3f} and perplexity_ratio {ratio:.3f}."
            )
