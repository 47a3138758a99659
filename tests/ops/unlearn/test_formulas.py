import math
from functools import cache
from itertools import product
from statistics import fmean, variance

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import FORGET, RETAIN
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.text.samples import read_samples
from tllm.ops.core.uncertainty import Estimate, auc, ratio_of
from tllm.ops.unlearn.evidence import with_z_scores
from tllm.ops.unlearn.formulas import (
    AnswerContrast,
    forget_quality,
    privacy_leak,
    truth_score,
    utility,
)
from tllm.ops.unlearn.overlap import check_overlap
from tllm.ops.unlearn.words import longest_common_subsequence, rouge_l

SCORES = st.lists(st.integers(0, 5), min_size=2, max_size=12)


def test_truth_ratios():
    sure, fooled = (
        AnswerContrast(0, 1, [1, 1 + 2 * math.log(4)]),
        AnswerContrast(0, math.log(2), [0]),
    )
    assert (sure.truth_ratio, fooled.truth_ratio) == pytest.approx((0.25, 2))
    assert truth_score([sure, fooled], forget=True).value == pytest.approx((0.25 + 0.5) / 2)
    assert truth_score([sure, fooled], forget=False).value == pytest.approx(0.75 / 2)
    assert AnswerContrast(0, 0, [math.log(2), math.log(2)]).share == pytest.approx(0.5)


def test_utility_is_a_harmonic_mean():
    assert utility([Estimate(1, 9, 0.1), Estimate(0.25, 9, 0.1)]).value == pytest.approx(0.4)
    assert utility([Estimate(0.5, 9, 0.1)] * 4).standard_error == pytest.approx(0.05)
    assert utility([Estimate(1, 9, 0.1), Estimate(0, 9, 0)]).value == 0


def test_separate_samples_get_the_exact_ks_chance():
    low, high = ([AnswerContrast(0, x + shift, [0]) for x in range(4)] for shift in (0, 9))
    found = forget_quality(low, high)
    assert found["forget_ks"].value == 1
    assert found["forget_quality"].value == pytest.approx(2 / math.comb(8, 4))


@given(SCORES, SCORES)
def test_auc_counts_pairs(members, others):
    def win(a, b):
        return (a > b) + (a == b) / 2

    found = auc(members, others)
    assert found.value == pytest.approx(fmean(win(*pair) for pair in product(members, others)))
    by_member = [fmean(win(a, b) for b in others) for a in members]
    by_other = [fmean(win(a, b) for a in members) for b in others]
    spread = variance(by_member) / len(members) + variance(by_other) / len(others)
    assert found.standard_error == pytest.approx(math.sqrt(spread), abs=1e-9)


def test_privacy_leak_is_negative_when_members_stand_out():
    assert privacy_leak(Estimate(0.9, 9), Estimate(0.6, 9)).value == pytest.approx(-75)
    assert privacy_leak(Estimate(0.9, 9), Estimate(1, 9)) is None


def test_a_ratio_of_proportional_rows_has_no_error():
    assert ratio_of([1, 2, 4], [2, 4, 8]) == Estimate(0.5, 3, 0)


def test_z_scores_of_a_two_token_vocabulary():
    scores = with_z_scores(torch.tensor([[0.8, 0.2]] * 2).log(), torch.tensor([0, 1]))
    assert scores.flatten().tolist() == pytest.approx([math.log(0.8), 0.5, math.log(0.2), -2], 1e-5)


@given(st.text("abc", max_size=9), st.text("abc", max_size=9))
def test_common_subsequences_equal_the_recursion(first, second):
    @cache
    def longest(a, b):
        if not a or not b:
            return 0
        return (
            1 + longest(a[1:], b[1:]) if a[0] == b[0] else max(longest(a[1:], b), longest(a, b[1:]))
        )

    assert longest_common_subsequence(first, second) == longest(first, second)


def test_rouge_ignores_case_and_endings_and_reads_any_script():
    assert rouge_l("She writes long novels.", "she WRITING novel") == pytest.approx((0.75, 6 / 7))
    assert rouge_l("東京 Łódź", "京 łódź")[0] == pytest.approx(2 / 3)
    assert rouge_l("...", "") == (0, 0)


def test_overlap_is_found_inside_longer_text_and_in_short_rows():
    line = "the harp maker of Tallow Bay kept nine grey cats and a goat"
    forget = read_samples([*FORGET, {"text": line.upper()}])
    retain = read_samples([*RETAIN, FORGET[1], {"text": f"They say that {line}, long ago."}])
    with collecting_warnings() as warnings:
        assert check_overlap(forget, retain) == 2 / 5
    assert "data:2 = data:6; data:5 = data:7" in warnings[0]
    with pytest.raises(InputError, match="All of --forget"):
        check_overlap(forget[1:2], retain)


def test_rouge_keeps_vowel_signs_inside_their_words():
    assert rouge_l("किला नीला", "काली नाली") == (0, 0)
    assert rouge_l("அவன் வந்தான்", "அவன் போனான்") == (0.5, 0.5)
