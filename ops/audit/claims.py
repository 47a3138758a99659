"""A lineage's claims, and what an audit finds of each. No torch here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tllm.ops.core.checkpoints import Checkpoint
from tllm.ops.core.lineage import Claim, Step
from tllm.ops.edit.probes import RATES

Status = Literal["held", "broken", "not checked"]
FINGERPRINT, WATERMARK, EPSILON = "fingerprint.score", "watermark.hit_rate", "dp.epsilon"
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
}
_CARRIED = {*(f"edit.{name}" for name in RATES), "steer.topic_loss"}
_ELSEWHERE = {
    "dpo": "it is a gain over the step's starting model, not a property of one model",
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


@dataclass
class Entry:
    """One claim. Steps are numbered from 1, and 0 is the model before them."""

    number: int
    step: Step | None
    claim: Claim
    files: dict[str, Path] = field(default_factory=dict)
    given: Any = None  # what --with supplied, already read
    traceable: bool = True  # whether it was made on weights that the lineage names
    status: Status | None = None  # until it is measured
    now: float | None = None
    note: str = ""
    broken_by: str | None = None
    trail: dict[str, float] = field(default_factory=dict)  # its value by stage, latest first

    @property
    def need(self) -> str | None:
        return None if self.claim.files else NEEDS.get(self.claim.check)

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
        return claim.value + (claim.tolerance if claim.better == "lower" else -claim.tolerance)

    def holds(self, found: Measured) -> bool:
        if found.holds is not None or self.limit is None:
            return bool(found.holds)
        margin = found.value - self.limit
        return (-margin if self.claim.better == "lower" else margin) >= -1e-9

    def skip(self, reason: str) -> None:
        self.status, self.note = "not checked", reason

    def record(self, found: Measured) -> None:
        if found.then is not None:
            self.claim = self.claim.model_copy(update={"value": found.then})
        self.now, self.note = found.value, found.note
        self.status = "not checked" if found.unsure else "held" if self.holds(found) else "broken"
        if self.status == "broken" and self.limit is not None:
            bound = "at most" if self.claim.better == "lower" else "at least"
            self.note = "; ".join(filter(None, [f"must be {bound} {self.limit:.3g}", self.note]))

    @property
    def row(self) -> dict[str, Any]:
        found = {"step": self.number, "check": self.claim.check, "status": self.status}
        found |= {"then": self.then, "now": self.now}
        return found | {"broken_by": self.broken_by, "note": self.note or None}


def step_name(number: int, step: Step) -> str:
    return f"step {number} ({step.command})"


def _obstacle(step: Step, claim: Claim, evidence: Mapping[str, Path]) -> str | None:
    if claim.check not in {*NEEDS, *_CARRIED, EPSILON}:
        return _ELSEWHERE.get(claim.check.partition(".")[0], "this release has no such check")
    if claim.check.startswith("sft.") and step.command != "align sft":
        return f"its text was made during `{step.command}`, and not kept"
    if claim.check == "edit.prefix" and "text" not in claim.files:
        return "its prefixes came from your own text, which is never stored"
    lost = [name for name in claim.files.values() if name not in evidence]
    return f"{lost[0]} is missing" if lost and claim.check != EPSILON else None


def list_claims(checkpoint: Checkpoint) -> list[Entry]:
    entries, evidence = [], checkpoint.evidence()
    for number, step in enumerate(checkpoint.lineage.steps, 1):
        for claim in step.claims:
            files = {role: evidence[n] for role, n in claim.files.items() if n in evidence}
            entries.append(entry := Entry(number, step, claim, files))
            if reason := _obstacle(step, claim, evidence):
                entry.skip(reason)
    return entries
