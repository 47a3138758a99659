"""The gates' linear tests, against another solver and their own definition."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from tllm.ops.edit.bank import detectors
from tllm.ops.edit.bank.detectors import Detectors, unit_row
from tllm.ops.edit.bank.layout import BOLD, GENTLE, strength
from tllm.ops.edit.bank.states import States, joined, tails_of, unowned
from tllm.ops.edit.bank.values import shutting

SEEDS = st.integers(0, 2**16)


def test_the_dual_solves_the_hinge_problem():
    points, own = np.random.default_rng(0).normal(size=(12, 20)), 3

    def cost(w):
        scores = points @ w[:-1] + w[-1]
        hinges = np.concatenate([1 - scores[:own], scores[own + 1 :]]).clip(0)
        slack = (hinges**2).sum() / detectors._SLACK + scores[own] ** 2 / 1e-4
        return w[:-1] @ w[:-1] + w[-1] ** 2 / detectors._BIAS + slack

    wanted = minimize(cost, np.zeros(21), method="BFGS").x[:-1]
    found = detectors._dual(torch.tensor(points @ points.T)[None], own)[0].numpy() @ points
    assert found == pytest.approx(wanted, abs=1e-3)


@given(SEEDS, st.booleans())
def test_each_gate_opens_on_its_own_states_alone(seed, has_bias):
    generator = torch.Generator().manual_seed(seed)

    def normal(*size):
        return torch.randn(*size, 64, generator=generator)

    # The last of each thing's six states is never fitted.
    text, things = normal(500) + 3, normal(10, 1) + 0.1 * normal(10, 6) + 3
    one, tails = unit_row(text, has_bias=has_bias), tails_of([[n] for n in range(10)])
    others = joined([States(things[:, 0], torch.arange(10), tails), unowned(text, [[99]] * 500)])
    rows = Detectors(one, text, things[:, :5]).fit(things[:, :5], tails, others, 0.6, 0.47, "")
    scores = torch.cat([things[:, 5], text]) @ rows[:, :-1].T + rows[:, -1]
    assert (scores > 0).equal(torch.eye(510, 10, dtype=torch.bool))


def test_text_that_mentions_a_thing_is_not_its_rival():
    torch.manual_seed(0)
    text, thing = torch.randn(300, 32), torch.randn(1, 1, 32)
    others = unowned(torch.cat([text, thing[0]]), [[9]] * 300 + [[5, 1, 2]])
    fitted = Detectors(unit_row(text, has_bias=True), text, None)
    (row,) = fitted.fit(thing, tails_of([[1, 2]]), others, 0.6, 0.47, "")
    assert (text @ row[:-1] + row[-1]).max() < -0.5 < 0.5 < thing[0, 0] @ row[:-1] + row[-1]


@given(SEEDS)
def test_a_value_never_lowers_what_stands_in_for_the_bias(seed):
    values, (one,) = torch.randn(9, 16, generator=torch.Generator().manual_seed(seed)).split(8)
    found = shutting(values, one)
    assert (found @ one >= 0.25 - 1e-4).all()
    assert found[values @ one > 0.25].equal(values[values @ one > 0.25])


def test_a_crowded_bank_is_gentler():
    lengths = [strength(subjects).longest for subjects in (1, 2000, 4000, 8000, 10**5)]
    middle = (BOLD.longest + GENTLE.longest) / 2
    assert lengths == pytest.approx([BOLD.longest] * 2 + [middle] + [GENTLE.longest] * 2)
