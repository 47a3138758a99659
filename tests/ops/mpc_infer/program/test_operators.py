"""Each operator across three roles, against float64 torch and against the emulator."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from three_roles import evaluate
from torch.nn.functional import gelu, silu

from tllm.ops.mpc_infer.program import operators
from tllm.ops.mpc_infer.program.plan import Block, NarrowNorm

NARROW = NarrowNorm(fraction=13, range=6, scale=11)  # mean squares of 0.024 to 32, at width 64


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def check(function, values, fraction, wanted, tolerance):
    found = {m: evaluate(function, values, fraction, mode=m) for m in ("fast", "exact", "emulator")}
    for value, in_range in found.values():
        assert in_range
        torch.testing.assert_close(value, wanted, atol=tolerance, rtol=tolerance)
    assert torch.equal(found["exact"][0], found["emulator"][0])


@given(st.integers(3, 40), st.integers(1, 20), st.data())
def test_truncation_never_fails_even_at_the_ends_of_its_range(bits, dropped, data):
    bits = min(bits, 52 - dropped)  # what float64 holds
    limit = 2 ** (bits + dropped) - 2**dropped
    chosen = data.draw(st.lists(st.integers(-limit, limit), max_size=5))
    values = torch.tensor([-limit, limit, 0, -1, 1, *chosen] * 20).double() / 2**dropped

    def truncate(e, x):
        return e.shares(e.truncate(x, 0, bits + 1))

    fast, in_range = evaluate(truncate, values, dropped)
    assert in_range
    assert ((fast - values.floor()) * (fast - values.floor() - 1) == 0).all()
    assert torch.equal(evaluate(truncate, values, dropped, mode="exact")[0], (values + 0.5).floor())


def test_fast_rounding_has_no_bias():
    values = torch.full((40_000,), -2.25)
    rounded, _ = evaluate(lambda e, x: e.round(x, 0), values, 20)
    assert float(rounded.mean()) == pytest.approx(-2.25, abs=0.015)  # seven standard errors


@pytest.mark.parametrize("outlier", [2.0**9, -(2.0**9), 2.0**10, 2.0**30])
def test_one_overflow_among_many_is_noticed_even_if_it_wraps_to_zero(outlier):
    values = noise(5000)
    values[77] = outlier
    assert not evaluate(lambda e, x: e.shares(e.truncate(x, 8, 7)), values, 20)[1]


@given(st.integers(1, 70), st.integers(0, 99))
def test_maximum(count, seed):
    values = (noise(3, count, seed=seed) * 4000).round() / 1024
    check(lambda e, x: operators.maximum(e, x, 7), values, 10, values.amax(1, keepdim=True), 0)


def test_argmax_and_its_ties():
    values = noise(6, 1000) * 5
    values[0, [999, 400]] = values[1, 0] = values[2, 999] = 40
    for mode in ("exact", "emulator", "fast"):
        labels, _ = evaluate(lambda e, x: operators.argmax(e, x, 7), values, 30, mode=mode)
        best = 1000 - labels.flatten() % 1024
        assert best[1:].tolist() == values.argmax(1)[1:].tolist()
        assert best[0] == 400 or (mode == "fast" and best[0] == 999)


@pytest.mark.parametrize("fraction", [13, 29])
@pytest.mark.parametrize(
    ("narrow", "sizes"), [(NARROW, (0.25, 4)), (None, (0.1, 6000))], ids=["narrow", "wide"]
)
def test_norm(narrow, sizes, fraction):
    values = noise(60, 64) * torch.logspace(*map(math.log10, sizes), 60)[:, None]
    wanted = torch.nn.functional.rms_norm(values, [64], eps=1e-3)
    check(lambda e, x: operators.norm(e, x, narrow, 1e-3, fraction), values, 45, wanted, 2e-3)


@pytest.mark.parametrize("size", [0.05, 6.5, 8, 40, 1000])
@pytest.mark.parametrize("mode", ["fast", "emulator"])
def test_a_narrow_norm_notices_a_row_outside_its_range(size, mode):
    values = noise(4, 64) * torch.tensor([1, 1, size, 1])[:, None]
    assert not evaluate(lambda e, x: operators.norm(e, x, NARROW, 0, 29), values, 45, mode=mode)[1]


@pytest.mark.parametrize("within", [4, 16])
@pytest.mark.parametrize(
    ("name", "stock"),
    [("gelu", gelu), ("gelu_tanh", lambda x: gelu(x, approximate="tanh")), ("silu", silu)],
)
def test_activation(name, stock, within):
    values = torch.cat([torch.linspace(-15.9, 15.9, 997), torch.tensor([-0.99, 0.99]) * 2**within])
    wanted = stock(values.double())
    check(lambda e, x: operators.activation(e, x, name, within), values, 45, wanted, 1e-3)


@pytest.mark.parametrize("within", [4, 16])
def test_soals_silu(within):
    values = torch.cat([torch.linspace(-15.9, 15.9, 997), torch.tensor([-0.99, 0.99]) * 2**within])
    check(lambda e, x: operators.soal_silu(e, x, within), values, 45, silu(values.double()), 1e-3)


@given(st.floats(16, 70), st.sampled_from([-1, 1]))
def test_an_activation_just_out_of_range_is_right_or_noticed(size, sign):
    values = torch.tensor([size * sign]).double()
    for _ in range(4):
        found, passed = evaluate(lambda e, x: operators.activation(e, x, "silu", 4), values, 45)
        assert not passed or float((found - silu(values)).abs()) < 2e-3


def softmax(block, positions):
    return lambda e, x: operators.softmax(e, x, positions, block, 1)


@pytest.mark.parametrize("block", [Block(), Block(anchored=True, score_range=7)])
def test_softmax_is_causal_and_survives_a_maximum_far_from_the_anchors(block):
    positions = torch.tensor([1, 2, 11, 22])
    scores = noise(3, 4, 23) * 3 + torch.tensor([-900, 0, 900])[:, None, None]
    scores[1, 2, [0, 1, 10, 11]], scores[1, 2, 5], scores[2, 3, 7] = 0, 21.5, 800
    future = torch.arange(23) > positions[:, None]
    wanted = (scores * math.log(2)).masked_fill(future, -math.inf).softmax(2)
    check(softmax(block, positions), scores.masked_fill(future, 30_000), 26, wanted, 1.5e-3)


@pytest.mark.parametrize("mode", ["fast", "emulator"])
def test_a_score_beyond_the_headroom_is_noticed_and_the_baseline_takes_it(mode):
    scores, positions = torch.zeros(1, 1, 9), torch.tensor([8])
    scores[..., 4] = 30
    assert not evaluate(softmax(Block(anchored=True), positions), scores, 26, mode=mode)[1]
    chances, in_range = evaluate(softmax(Block(), positions), scores, 26, mode=mode)
    assert in_range
    assert float(chances[..., 4]) == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("block", [Block(), Block(anchored=True, score_range=6)])
def test_softmax_over_the_longest_context(block):
    scores = torch.zeros(2, 1, 1024)
    scores[1, :, 2:-2] = 21.9
    chances, in_range = evaluate(softmax(block, torch.tensor([1023])), scores, 26)
    assert in_range
    wanted = (scores.double() * math.log(2)).softmax(2)
    torch.testing.assert_close(chances, wanted, atol=2e-5, rtol=0.01)
