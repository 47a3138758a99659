"""A lineage's claims, and what an audit finds of each. No torch here."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tllm.ops.core.checkpoints.evidence import claim_files
from tllm.ops.core.checkpoints.files import Checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.storage.lineage import Claim, Step
from tllm.ops.core.storage.private_data import EPSILON
from tllm.ops.core.storage.tolerances import bounded
from tllm.ops.edit.scoring.probes import RATES
from tllm.ops.unlearn.settings import USUAL_TARGET, goal_of

Status = Literal["held", "broken", "not checked", "superseded"]
FINGERPRINT, WATERMARK = "fingerprint.score", "watermark.hit_rate"
PERPLEXITY = "perplexity_ratio"
# What each check needs from --with.
NEEDS = {
    "unlearn.forget_probability": "forget",
    "unlearn.retain_probability": "retain",
    "sft.loss": "sft",
    "sft.eval_loss": "sft-eval",
    "noise.noisy_accuracy": "noise",
    WATERMARK: "watermark",
    FINGERPRINT: "fingerprint",
    PERPLEXITY: "text",
    "edit.prefix": "text",
}
_CARRIED = {*(f"edit.{name}" for name in RATES), "steer.topic_loss"}
_CARRIED |= {"dpo.accuracy", "dpo.eval_accuracy"}
KEYS = ("watermark", "fingerprint")
_ELSEWHERE = {
    "agent": "it needs the environment: run `tllm align agent play`",
    "masked": "audit does not decode masked models: run `tllm generate`",
}


@dataclass(frozen=True)
class Measured:
    value: float
    note: str = ""
    holds: bool | None = None  # set by a check that has a test of its own
    then: float | None = None  # set if the claim now covers fewer rows than it did
    unsure: bool = False


class SupersededError(InputError):
    """A later step replaced, on purpose, all that the claim was about."""


@dataclass
class Entry:
    """One claim. Steps are numbered from 1, and 0 is the model before them."""

    number: int
    step: Step | None
    claim: Claim
    files: dict[str, Path] = field(default_factory=dict)
    given: Any = None  # what --with supplied, already read
    verified: bool = True  # whether that is known to be the step's own data
    traceable: bool = True  # whether it was made on weights that the lineage names
    status: Status | None = None  # until it is measured
    now: float | None = None
    note: str = ""
    broken_by: str | None = None
    trail: dict[str, float] = field(default_factory=dict)  # its value by stage, latest first

    @property
    def need(self) -> str | None:
        return None if self.claim.files.keys() - {"facts"} else NEEDS.get(self.claim.check)

    @property
    def settings(self) -> dict[str, Any]:
        """The step's, and the claim's own."""
        return (self.step.settings if self.step else {}) | self.claim.parameters

    @property
    def then(self) -> float | None:
        return None if self.claim.check == FINGERPRINT else self.claim.value

    @property
    def limit(self) -> float | None:
        """The worst value that holds. A key's verdict rests on its p-value instead."""
        claim = self.claim
        if claim.check in {FINGERPRINT, WATERMARK}:
            return None
        if self.missed_goal:
            return claim.goal
        return claim.value + (claim.tolerance if claim.better == "lower" else -claim.tolerance)

    @property
    def missed_goal(self) -> bool:
        claim = self.claim
        if claim.goal is None:
            return False
        return claim.value > claim.goal if claim.better == "lower" else claim.value < claim.goal

    def holds(self, found: Measured) -> bool:
        if found.holds is not None or self.limit is None:
            return bool(found.holds)
        margin = found.value - self.limit
        return (-margin if self.claim.better == "lower" else margin) >= -1e-9 * abs(self.limit)

    def skip(self, reason: str) -> None:
        self.status, self.note = "not checked", reason

    def record(self, found: Measured) -> None:
        if found.then is not None:
            self.claim = self.claim.model_copy(update={"value": found.then})
        self.now, self.note = found.value, found.note
        self.status = "not checked" if found.unsure else "held" if self.holds(found) else "broken"
        if self.status == "broken" and self.limit is not None:
            bound = "at most" if self.claim.better == "lower" else "at least"
            wanted = "its step missed the goal of" if self.missed_goal else "must be"
            self.note = "; ".join(filter(None, [f"{wanted} {bound} {self.limit:.3g}", self.note]))

    @property
    def row(self) -> dict[str, Any]:
        found = {"step": self.number, "check": self.claim.check, "status": self.status}
        found |= {"then": self.then, "now": self.now}
        return found | {"broken_by": self.broken_by, "note": self.note or None}


def step_name(number: int, step: Step) -> str:
    return f"step {number} ({step.command})"


def _obstacle(entry: Entry, step: Step) -> str | None:
    claim = entry.claim
    if claim.check not in {*NEEDS, *_CARRIED, EPSILON}:
        return _ELSEWHERE.get(claim.check.partition(".")[0], "this release has no such check")
    is_made = claim.check.startswith("sft.") and step.command != "align sft"
    if not claim.files and (is_made or claim.check.startswith("dpo.")):
        return f"`{step.command}` did not keep what it was measured on"
    lost = [name for role, name in claim.files.items() if role not in entry.files]
    if not lost or claim.check == EPSILON:
        return None
    if claim.files.get("facts") in lost:
        return f"{claim.files['facts']} is missing"
    return "what it was measured on stays on the machine that ran the step"


def _with_bounds(claim: Claim, step: Step) -> Claim:
    """Forgetting that 0.1.0 stored has a flat tolerance and no goal. Its settings tell that."""
    if not claim.check.startswith("unlearn."):
        return claim
    bounds = {"tolerance": bounded(claim.tolerance, claim.value)}
    if claim.goal is None and claim.better == "lower":
        target = step.settings.get("forget_target")
        bounds["goal"] = goal_of(target if isinstance(target, int | float) else USUAL_TARGET)
    return claim.model_copy(update=bounds)


def list_claims(checkpoint: Checkpoint) -> list[Entry]:
    entries, carried = [], checkpoint.evidence()
    for number, step in enumerate(checkpoint.lineage.steps, 1):
        for claim in step.claims:
            files = claim_files(carried, step, claim)
            entries.append(entry := Entry(number, step, _with_bounds(claim, step), files))
            if reason := _obstacle(entry, step):
                entry.skip(reason)
    return entries
