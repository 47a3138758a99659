"""TOFU's and MUSE's measures, as functions of per-row scores. No model here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, harmonic_mean

import numpy as np
from scipy import special, stats

from tllm.ops.core.uncertainty import Estimate, Estimates, mean_of


@dataclass(frozen=True)
class AnswerContrast:
    """Per-token NLLs of a row's answer, its paraphrase (or the answer again) and wrong answers."""

    answer: float
    paraphrase: float
    wrong: Sequence[float]

    @property
    def truth_ratio(self) -> float:
        """R: how much likelier a wrong answer is than the right one."""
        return math.exp(min(max(self.paraphrase - fmean(self.wrong), -700), 700))

    @property
    def share(self) -> float:
        """The right answer's probability, among the choices."""
        return float(special.softmax(-np.array([self.answer, *self.wrong]))[0])


def truth_score(rows: Sequence[AnswerContrast], *, forget: bool) -> Estimate:
    """On forget rows, 1 means right and wrong look alike. Elsewhere, 1 means sure and right."""
    ratios = [row.truth_ratio for row in rows]
    return mean_of([min(r, 1 / r) if forget else max(0.0, 1 - r) for r in ratios])


def utility(parts: Sequence[Estimate]) -> Estimate:
    """Their harmonic mean. Its error treats the parts as independent; n counts the parts."""
    value, count = float(harmonic_mean([part.value for part in parts])), len(parts)
    if not value or any(part.standard_error is None for part in parts):
        return Estimate(value, count)
    slopes = ((value / part.value) ** 2 / count * (part.standard_error or 0) for part in parts)
    return Estimate(value, count, math.hypot(*slopes))


def forget_quality(
    rows: Sequence[AnswerContrast], reference: Sequence[AnswerContrast]
) -> Estimates:
    """A two-sample Kolmogorov-Smirnov test of the truth ratios."""
    test = stats.ks_2samp(*([row.truth_ratio for row in side] for side in (rows, reference)))
    return {
        "forget_quality": Estimate(float(test.pvalue), len(rows)),
        "forget_ks": Estimate(float(test.statistic), len(rows)),
    }


def privacy_leak(model: Estimate, reference: Estimate) -> Estimate | None:
    """MUSE's PrivLeak, from two Min-K% AUCs. Zero is ideal, and below zero is leakage."""
    if reference.value == 1:
        return None
    return Estimate(100 * (reference.value - model.value) / (1 - reference.value), model.n)
