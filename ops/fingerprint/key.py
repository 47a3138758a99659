"""The fingerprint key, and the verdict that its calibration allows. No torch here."""

import math
import re
import zlib
from collections.abc import Sequence
from typing import ClassVar, Literal

from tllm.ops.core.ownership.keys import Key
from tllm.ops.core.ownership.suspects import Verdict
from tllm.ops.fingerprint.settings import Kind, Method

Access = Literal["scores", "answers"]
ACCESSES: tuple[Access, ...] = ("scores", "answers")
ANSWER_TOKENS, BUCKETS = 4, 64


class FingerprintKey(Key):
    """Its arrays are each access's verifier, as `ACCESS.NAME`, and any `images`."""

    KIND: ClassVar[str] = "fingerprint"

    method: Method
    model_kind: Kind
    weights: str
    names: list[str]
    prompts: list[str]
    calibration: dict[Access, list[float]]  # scores of independent models that fitting never saw
    start_tokens: int | None = None  # such as BOS, which changes the answers to queries this short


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


def judge(
    score: float, calibration: Sequence[float], alpha: float
) -> tuple[float | None, Verdict, str]:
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
