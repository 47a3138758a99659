"""From the two tests to a verdict, in words that a non-specialist can follow."""

from dataclasses import dataclass, field

from tllm.ops.core.errors import InputError
from tllm.ops.core.ownership.suspects import Verdict
from tllm.ops.fingerprint.bases import Base
from tllm.ops.fingerprint.descent.layers import NARROWEST, Layers
from tllm.ops.fingerprint.descent.start import SharedStart, fixed_points_p, shared_start
from tllm.ops.fingerprint.descent.update import DERIVED, UNRELATED, Carried, Share, carried_by_layer

_UNDONE = {
    "none": "",
    "shuffled": " Its residual stream had been shuffled.",
    "rotated": " Its residual stream had been rotated.",
}
_IF_TUNED = (
    " Weights do not show which came first. If yours is a fine-tune, so that others share its "
    "start, give its --base."
)
_IF_OWN = " If that base is yours and private, add --from-scratch."


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str
    p_value: float | None = None
    start: SharedStart | None = None
    changes: dict[int, Carried] = field(default_factory=dict)

    @property
    def carried(self) -> Share | None:
        return Carried.joined(list(self.changes.values())).detail if self.changes else None


def decide(mine: Layers, theirs: Layers, base: Base | None, alpha: float, seed: int) -> Finding:
    for model in (mine, theirs):
        if not model.testable:
            return Finding(
                "inconclusive",
                f"{model.name} has no numbered layers with MLP matrices of width {NARROWEST} or "
                "more, as a transformer has, so there are no units to match.",
            )
    start = shared_start(mine, theirs, seed)
    if (p := start.p_value) > alpha:
        if len(start.layers) * fixed_points_p(start.layers[0].tested) > alpha:
            reason = "the models are too narrow for any evidence to reach that --alpha."
            return Finding("inconclusive", reason, p, start)
        reason = f"its weights match yours no better than an independent model's may (p = {p:.2g})."
        return Finding("not detected", reason, p, start)
    if not any(match.found for match in start.layers):
        reason = (
            "the weights have a trace in common, but none of your layers is in the suspect. Long "
            "retraining leaves that, and so does an independent run from the same random seed."
        )
        return Finding("inconclusive", reason, None, start)
    if base is not None:
        return _beyond_base(mine, theirs, base, start, alpha, seed)
    related = sum(match.related for match in start.layers)
    reason = (
        f"the two come from one training run: {related} of your {len(start.layers)} layers show "
        f"it (p = {p:.2g})."
    )
    return Finding("detected", reason + _UNDONE[start.alignment.disguise] + _IF_TUNED, p, start)


def _beyond_base(
    mine: Layers, theirs: Layers, base: Base, start: SharedStart, alpha: float, seed: int
) -> Finding:
    shared = f"the suspect shares a start with your model, as any fine-tune of {base.name} does"
    if base.files is None:
        reason = f"{shared}. To tell them apart, give that model as --base.{_IF_OWN}"
        return Finding("inconclusive", reason, None, start)
    before = Layers(base.files, base.name)
    from_base = shared_start(mine, before, seed) if before.testable else None
    if (
        not from_base
        or from_base.p_value > alpha
        or from_base.alignment.disguise != "none"
        or before.width != mine.width
    ):
        raise InputError(
            f"{mine.name} does not come from {base.name}, or not with its width and order of "
            "coordinates. Give the model that it was tuned from as --base, or --from-scratch."
        )
    if mine.is_compressed and not before.is_compressed:
        reason = (
            f"{shared}. Yours is quantised or pruned, and others who do that make the same "
            "changes. Give your model as it was before that."
        )
        return Finding("inconclusive", reason, None, start)
    changes = carried_by_layer(mine, before, theirs, from_base, start)
    if not changes:
        reason = f"{shared}, and the layers that it has are the same in your model and the base."
        return Finding("inconclusive", reason, None, start)
    whole = (joined := Carried.joined(list(changes.values()))).detail
    p = None if joined.looks_retrained else max(start.p_value, whole.p_above(DERIVED))
    carries = (
        f"{max(whole.value, 0):.0%} ± {2 * whole.error:.0%} of the fine detail of your changes"
    )
    verdict: Verdict
    if p is not None and p <= alpha:
        verdict, reason = "detected", f"the suspect carries {carries} to {base.name} (p = {p:.2g})."
        reason += _UNDONE[start.alignment.disguise]
    elif whole.p_below(UNRELATED) <= alpha:
        verdict, reason = "not detected", f"{shared}, but it carries only {carries}.{_IF_OWN}"
        p = 1.0
    else:
        verdict = "inconclusive"
        reason = (
            f"{shared}, and carries {carries}. That may come from a merge with your model, or "
            "from another tune on the same data."
        )
    return Finding(verdict, reason, p, start, changes)
