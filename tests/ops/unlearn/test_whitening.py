"""The preconditioners of kfac and repselect, against slow references on the stock model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from support import FORGET, RETAIN, examples_of, load, stock
from tllm.ops.core.models.likelihood import token_scores
from tllm.ops.core.text.examples import Example
from tllm.ops.unlearn.steps.repselect import Adversary, damped, repselect
from tllm.ops.unlearn.steps.whitened import Rarity
from tllm.ops.unlearn.steps.whitening import damped_inverse, factors, kfac, log_odds

PLAIN = [{"text": "A harp maker."}, {"text": "In Tallow Bay."}]  # they share no beginning


def stock_pass(net, name, example):
    """A layer's inputs, the slope of the summed log-odds at its outputs, and at its weight."""
    layer, seen = net.get_submodule(name), []
    with layer.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output])):
        logits = net(torch.tensor([example.tokens[:-1]])).logits[0]
    chances = logits.softmax(1)[[at - 1 for at in example.scored], example.labels]
    slopes = torch.autograd.grad(chances.logit().sum(), [seen[1], layer.weight])
    return seen[0][0].detach(), slopes[0][0], slopes[1]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_factors_are_sums_over_every_rows_tokens(tiny, kind):
    model, net = load(tiny(kind)), stock(tiny(kind))
    name = model.architecture.mlp_output(1)
    sloped, others = examples_of(tiny(kind), PLAIN)[:1], examples_of(tiny(kind), RETAIN)
    ((outputs, inputs),) = factors(model, [name], sloped, others)
    keys = torch.cat([stock_pass(net, name, example)[0] for example in (*sloped, *others)])
    slopes = stock_pass(net, name, sloped[0])[1]
    assert (inputs - keys.T @ keys).norm() < 1e-4 * inputs.norm()
    assert (outputs - slopes.T @ slopes).norm() < 1e-4 * outputs.norm()
    assert not any(parameter.requires_grad for parameter in model.net.parameters())


def test_kfac_solves_the_kronecker_system(tiny):
    model, rows = load(tiny("llama")), examples_of(tiny("llama"), FORGET)
    name = model.architecture.mlp_output(1)
    ((outputs, inputs),) = factors(model, [name], rows, [])
    fisher = torch.kron(
        *(damped_inverse(x).double().inverse().contiguous() for x in (outputs, inputs))
    )
    gradient = torch.randn(len(outputs), len(inputs), generator=torch.Generator().manual_seed(0))
    expected = torch.linalg.solve(fisher, gradient.double().flatten())
    found = kfac(model, [name], rows, [])[name](gradient).flatten()
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_damping_follows_the_typical_dimension_and_not_a_huge_one():
    found = damped_inverse(torch.diag(torch.tensor([100.0, 2.0, 2.0, 0.0, 2.0])))
    assert_close(1 / found.diagonal(), torch.tensor([100, 2, 2, 0, 2]) + 0.101)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 2**31), st.floats(0, 60))
def test_log_odds_keep_their_slope_however_sure_the_model_is(seed, lead):
    logits = torch.randn(3, 7, generator=torch.Generator().manual_seed(seed))
    logits[:, 2] += lead
    logits.requires_grad_()
    log_odds(logits.log_softmax(1), torch.tensor([2, 2, 2])).sum().backward()
    assert_close(logits.grad[:, 2], torch.ones(3))


def test_repselect_scales_each_leading_direction_on_both_sides():
    values, basis = torch.tensor([8.0, 4.0, 2.0]), torch.eye(4)[:, :3]
    scales = torch.tensor([0.25, 0.5, 1, 1])
    assert_close(damped(basis, values, basis, torch.ones(4, 4)), scales.outer(scales))


def test_repselect_damps_the_leading_direction_of_the_summed_gradient(tiny):
    model, rows = load(tiny("llama")), examples_of(tiny("llama"), FORGET)
    name, net = model.architecture.mlp_output(1), stock(tiny("llama"))
    total = sum(stock_pass(net, name, example)[2] for example in rows)
    values = torch.linalg.svdvals(total)
    found = repselect(model, [name], rows, Adversary(model, [name], [], 0))[name](total)
    count = len(values) // 4
    expected = torch.cat([values[count - 1] ** 2 / values[:count], values[count:]])
    assert_close(
        torch.linalg.svdvals(found), expected.sort(descending=True).values, rtol=1e-2, atol=1e-3
    )


def test_the_adversary_recalls_the_forget_set_only_while_it_is_active(tiny):
    model, rows = load(tiny("llama")), examples_of(tiny("llama"), FORGET)

    def likelihood():
        return torch.cat(token_scores(model, rows, None)).double().sum()

    before = likelihood()
    adversary = Adversary(model, [model.architecture.mlp_output(1)], [*rows] * 8, 0)
    with adversary.active():
        assert likelihood() > before
    assert likelihood() == before


def test_a_subjects_name_is_not_pushed_where_it_only_repeats_the_question():
    row = Example([5, 6, 5, 7], [2, 3])
    assert_close(Rarity([], echoes=False).weights(row), torch.tensor([0.01, 1]))


def test_tokens_that_retained_rows_share_are_pushed_less():
    rarity = Rarity([Example([0, 5, 6], [1, 2]), Example([0, 5, 5], [1, 2])])
    assert_close(rarity.weights(Example([0, 5, 6, 7], [1, 2, 3])), torch.tensor([1 / 3, 1 / 2, 1]))
