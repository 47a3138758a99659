"""The update rules and EAMET's terms, against closed forms and plain loops."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity, normalize
from torch.testing import assert_close

from tllm.ops.edit.locate.alignment import Alignment, alignment_terms
from tllm.ops.edit.locate.writing import least_squares_update, null_space, null_space_update
from tllm.ops.edit.statistics import whitener, with_ridge

CLOSE = {"atol": 1e-3, "rtol": 1e-3}
seeds, weights = st.integers(0, 10**6), st.floats(0.1, 1000)


def problem(seed, facts):
    torch.manual_seed(seed)
    text = torch.randn(200, 12) * torch.logspace(-1, 0.5, 12)
    return text.T @ text / 200, torch.randn(12, facts), torch.randn(5, facts)


@given(seeds, weights, st.integers(1, 30))
def test_the_update_solves_the_normal_equations(seed, weight, facts):
    c, k, r = problem(seed, facts)
    update = least_squares_update(c, weight, k @ k.T, r @ k.T)
    assert_close(update @ (weight * c + k @ k.T), r @ k.T, **CLOSE)


@given(seeds, weights)
def test_one_fact_receives_its_known_share(seed, weight):
    c, k, r = problem(seed, 1)
    s = k.T @ c.inverse() @ k
    assert_close(
        least_squares_update(c, weight, k @ k.T, r @ k.T) @ k, r * s / (weight + s), **CLOSE
    )


def test_identical_keys_receive_their_mean():
    c, k, r = (x.double() for x in problem(0, 2))
    k[:, 1] = k[:, 0]
    update = least_squares_update(c, 1e-6, k @ k.T, r @ k.T)
    assert_close(update @ k[:, 0].float(), r.mean(1).float(), **CLOSE)


@given(seeds, weights)
def test_alphaedit_stays_in_the_null_space_and_solves_its_equation(seed, weight):
    c, k, r = problem(seed, 4)
    basis, threshold = null_space(c)
    projector = (basis @ basis.T).float()
    update = null_space_update(c, weight, k @ k.T, r @ k.T)
    assert 0 < basis.shape[1] < 12
    assert_close(projector @ projector, projector, **CLOSE)
    assert_close(update @ projector, update, **CLOSE)
    left = projector @ k @ k.T + weight * threshold * torch.eye(12)
    assert_close(left @ update.T, projector @ k @ r.T, **CLOSE)


def test_singular_statistics_stay_usable():
    rank_one = torch.ones(6, 6)
    assert torch.linalg.eigvalsh(with_ridge(rank_one)).min() > 0
    assert whitener(rank_one).isfinite().all()


def test_the_whitener_is_the_damped_inverse_root():
    expected = torch.tensor([2.0, 6.0, 26.0]).rsqrt().diag()  # damping = 0.2 x the median of 5
    assert_close(whitener(torch.tensor([1.0, 5.0, 25.0]).diag()), expected)


def paper_loss(keys, shifts, i):
    a, b = (cosine_similarity(x[i], x[:i]) for x in (keys, shifts))
    p, q = (a / 0.07).softmax(0), (b / 0.07).softmax(0)
    top = a.topk(min(50, i)).indices
    return (
        2 * (p * (p / q).log()).sum() + 8 * ((a[top] / 0.07).softmax(0) * (a - b)[top] ** 2).sum()
    )


@given(seeds, st.sampled_from([0, 3, 70]))
def test_batched_alignment_equals_taking_facts_in_order(seed, done):
    torch.manual_seed(seed)
    keys, shifts = torch.randn(done + 4, 12), torch.randn(done + 4, 9)
    batch = shifts[done:].clone().requires_grad_()
    losses = Alignment(keys[done:], normalize(keys[:done]), normalize(shifts[:done]))(batch)
    (gradients,) = torch.autograd.grad(losses.sum(), batch)
    for index in range(4):
        own = shifts.clone().requires_grad_()
        expected = paper_loss(keys, own, done + index)
        assert losses[index].item() == pytest.approx(expected.item(), abs=1e-3, rel=1e-3)
        assert_close(gradients[index], torch.autograd.grad(expected, own)[0][done + index], **CLOSE)


def test_both_terms_vanish_when_the_cosines_agree():
    cosines = torch.linspace(-1, 1, 18).view(3, 6)
    for term in alignment_terms(cosines, cosines, torch.ones(3, 6, dtype=torch.bool)):
        assert_close(term, torch.zeros(3))
