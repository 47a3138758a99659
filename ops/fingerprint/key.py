"""The fingerprint key, and the verdict that its calibration allows. No torch here."""

import math
import re
import zlib
from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import Field

from tllm.ops.core.ownership.keys import Key
from tllm.ops.core.ownership.suspects import Verdict
from tllm.ops.fingerprint.settings import Kind, Method

Access = Literal["scores", "answers"]
ACCESSES: tuple[Access, ...] = ("scores", "answers")
ANSWER_TOKENS, BUCKETS = 4, 64
Judgement = tuple[float | None, Verdict, str]
UNCHECKED = (
    "A key of version 1 cannot show that its calibration models are comparable with yours, or "
    "tell a copy of a fine-tune from its base. Create it again."
)


class FingerprintKey(Key):
    """Its arrays are each access's verifier, as `ACCESS.NAME`, and any `images`."""

    KIND: ClassVar[str] = "fingerprint"
    VERSION: ClassVar[int] = 2

    method: Method
    model_kind: Kind
    weights: str
    names: list[str]
    prompts: list[str]
    calibration: dict[Access, list[float]]  # scores of independent models that fitting never saw
    start_tokens: int | None = None  # such as BOS, which changes the answers to queries this short
    unlike: int | None = None  # models left out of the calibration; version 1 tested none
    # For a fine-tune. Its calibration then has only other fine-tunes of that base, and a copy must
    # also score above a floor, which the base and unrelated models stay under.
    base: str | None = None
    floors: dict[Access, float] = Field(default_factory=dict)

    def verdict(self, score: float, access: Access, alpha: float) -> Judgement:
        p, verdict, reason = judge(score, self.calibration[access], alpha)
        if p is None and self.base:
            reason = (
                f"your model is a fine-tune of {self.base}, and this key cannot tell a copy from "
                f"that model or from others' fine-tunes of it. That takes {models_needed(alpha)} "
                "comparable ones as --independent models, and --base. With the suspect's weights, "
                "use `tllm fingerprint weights`. If the base is yours and private, create the key "
                "with --from-scratch."
            )
        elif p is None and self.unlike:
            reason += f" {self.unlike} were left out, since they do not behave like peers of yours."
        elif verdict == "detected" and score <= self.floors.get(access, -math.inf):
            reason = f"{reason[:-1]}, but too little to rule out your base or an unrelated model."
            return None, "inconclusive", reason
        elif verdict == "detected" and self.unlike is None:
            reason += f" {UNCHECKED}"
        return p, verdict, reason


def bucket(answer: str, kind: Kind) -> int:
    """A label, or the start of a completion's first word: a few tokens settle that much."""
    if kind == "causal":
        answer = match[0] if (match := re.search(r"\w{1,3}|\S", answer)) else ""
    return zlib.crc32(answer.strip().encode(errors="replace")) % BUCKETS


def rank_p_value(score: float, calibration: Sequence[float]) -> float:
    return (1 + sum(other >= score for other in calibration)) / (len(calibration) + 1)


def models_needed(alpha: float) -> int:
    """The fewest calibration models with which the p-value can reach alpha."""
    return math.ceil(1 / alpha - 1 - 1e-9)


def judge(score: float, calibration: Sequence[float], alpha: float) -> Judgement:
    count = len(calibration)
    if (short := models_needed(alpha) - count) > 0:
        return (
            None,
            "inconclusive",
            f"the score is {score:.3f}, but the key has {count} calibration model(s). To settle it "
            f"at --alpha {alpha:g}, create the key again with {short} more --independent model(s).",
        )
    p, below = rank_p_value(score, calibration), sum(other < score for other in calibration)
    reason = f"the suspect scores above {below} of {count} independent models (p = {p:.2g})."
    return p, "detected" if p <= alpha else "not detected", reason
