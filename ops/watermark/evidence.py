"""From a suspect's answers to hit rates and p-values. No torch here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tllm.ops.core.ownership.suspects import Verdict
from tllm.ops.watermark.key import WatermarkKey

_SUGGESTIVE = 0.05
UNSEEDED = (
    "A key of version 1 has no seed, so it cannot prove that its tails were drawn at random. Its "
    "p-value holds only if you can show that the key is older than the suspect."
)
INEXACT = (
    "The paper's test is not exact: its trigger was optimised, and could also work on an innocent "
    "model that is unlike the owner's base."
)


def tail_p_value(groups: Sequence[Sequence[int]]) -> float:
    """The chance that one count picked at random from each group sums to the first ones' or more.

    A model that never met the key cannot tell a tail from its decoys, so this is exact.
    """
    import numpy as np

    chances = np.ones(1)
    for counts in groups:
        chances = np.convolve(chances, np.bincount(counts) / len(counts))
    return min(float(chances[sum(counts[0] for counts in groups) :].sum()), 1.0)


def mcnemar(only_with: int, only_without: int) -> float:
    """Exact and one-sided."""
    from scipy.stats import binom

    return float(binom.sf(only_with - 1, only_with + only_without, 0.5))


def welch(first: Sequence[bool], second: Sequence[bool]) -> float | None:
    """The paper's two-sided test. It is undefined if neither arm varies."""
    import numpy as np

    if len(set(first)) == len(set(second)) == 1:
        return None
    from scipy.stats import ttest_ind_from_stats

    arms = [(np.mean(arm), np.std(arm, ddof=1), len(arm)) for arm in (first, second)]
    return float(ttest_ind_from_stats(*arms[0], *arms[1], equal_var=False).pvalue)


def is_hit(answer: str, mark: str) -> bool:
    return "".join(answer.split()).startswith("".join(mark.split()))


@dataclass(frozen=True)
class Evidence:
    metrics: dict[str, Any]
    details: dict[str, Any]

    def verdict(self, alpha: float) -> tuple[Verdict, str]:
        p = self.metrics["p_value"]
        if p <= alpha and self.details["recipe"] == "paper":
            reason = (
                f"the trigger works on the suspect, and not on the unmarked base (p = {p:.2g})."
            )
            return "detected", f"{reason} {INEXACT}"
        if p <= alpha:
            reason = f"a model that never met this key does as well with chance {p:.2g}."
            return "detected", reason if self.details["seeded"] else f"{reason} {UNSEEDED}"
        if self.details["smallest_p_value"] > alpha:
            return "inconclusive", "no answers to this key could reach that --alpha. Raise it."
        if p <= _SUGGESTIVE:
            return "inconclusive", f"p = {p:.2g} is suggestive, but above --alpha {alpha:g}."
        if self.metrics["decoy_rate"] > 0.5:
            return "inconclusive", "the suspect writes the pattern for decoys too."
        return "not detected", f"the key's triggers do no better than chance (p = {p:.2g})."


def weigh(key: WatermarkKey, answers: Sequence[str]) -> Evidence:
    """`answers` are in the order of `key.queries()`."""
    import numpy as np

    hits = (is_hit(answer, key.mark) for answer in answers)
    tables = [  # [prompts, the tail + decoys + no trigger]
        np.array([list(islice(hits, len(group.decoys) + 2)) for _ in group.prompts])
        for group in key.groups
    ]
    live, plain = (np.concatenate([table[:, arm] for table in tables]) for arm in (0, -1))
    decoys = np.concatenate([table[:, 1:-1].flatten() for table in tables])

    def beats(other: Any) -> float:
        return mcnemar(int((live & ~other).sum()), int((other & ~live).sum()))

    if key.paper:  # the trigger must matter, and more so than it did before the mark
        p_value, smallest = max(beats(plain), beats(np.array(key.base_hits))), 0.5 ** len(live)
    else:
        p_value = tail_p_value([table[:, :-1].sum(0).tolist() for table in tables])
        smallest = 1 / math.prod(len(group.decoys) + 1 for group in key.groups)
    metrics = {
        "p_value": p_value,
        "hit_rate": float(live.mean()),
        "untriggered_rate": float(plain.mean()),
        "decoy_rate": float(decoys.mean()),
    }
    details = {
        "key_id": key.id,
        "commitment": key.commitment,
        "seeded": key.seed is not None,  # and checked, when the key was read
        "prompts": len(live),
        "queries": len(answers),
        "recipe": "paper" if key.paper else "tllm",
        "smallest_p_value": smallest,
        "mcnemar_p_value": beats(plain),
        "welch_p_value": welch(live.tolist(), plain.tolist()),
    }
    return Evidence(metrics, details)
