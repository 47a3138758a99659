"""Each method's step, against the equations written out on the stock model."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid
from torch.testing import assert_close

from support import FORGET, RETAIN, examples_of, load, stock, stock_log_probs
from tllm.ops.core.training.settings import TrainSettings, make_plan
from tllm.ops.core.training.steps import SFT_DEFAULTS
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.unlearn.settings import UnlearnSettings, make_recipe, tuned_modules
from tllm.ops.unlearn.steps.gradients import UnlearnStep
from tllm.ops.unlearn.steps.objectives import Misdirection, Unlikelihood
from tllm.ops.unlearn.steps.probe import ForgetProbe, ProbeClassifier, fit_classifier, robust_loss
from tllm.ops.unlearn.steps.regularizer import KLRegularizer
from tllm.ops.unlearn.steps.remaining import RemainingRows

LAYER = 1


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


class Case:
    """A rule and a stock model, both moved away from the same starting weights."""

    def __init__(self, folder, method, moved=0.02, regularized=False, aim=1e-9, **changes):
        model, self.net, self.start = load(folder), stock(folder), stock(folder)
        self.forget, self.retain = examples_of(folder, FORGET), examples_of(folder, RETAIN)
        shape = model.architecture
        self.recipe = replace(
            make_recipe(UnlearnSettings(method=method), TrainSettings(), shape), **changes
        )
        plan = make_plan(TrainSettings(micro_batch_tokens=50), SFT_DEFAULTS, shape, 4)
        self.trainable = TrainableModel(
            model, plan.confined(tuned_modules(self.recipe, shape, ())), 0
        )
        self.tuned = [self.net.get_parameter(name) for name in self.trainable.tuned()]
        torch.manual_seed(0)
        self.probe = ForgetProbe(
            ProbeClassifier(torch.randn(9, 32) / 9).requires_grad_(False), LAYER, None
        )
        self.objective = Unlikelihood(
            self.recipe, self.probe if self.recipe.probe_weight else None, aim
        )
        if method == "rmu":
            self.objective = Misdirection(self.trainable, self.forget, LAYER, 0)
        start = self.trainable.read(self.forget)
        rows = RemainingRows(
            self.trainable, self.forget, {}, start, target=aim, margin=1, batch_size=9, seed=0
        )
        watch = SimpleNamespace(rows=rows, kept=rows.kept)
        regularizer = KLRegularizer(self.trainable, self.forget, 0) if regularized else None
        parts = self.trainable, self.recipe, self.objective
        self.train_step = UnlearnStep(*parts, watch, self.retain, regularizer)
        self.trainable.assign([w + moved * torch.randn_like(w) for w in self.trainable.weights])
        torch._foreach_copy_([p.data for p in self.tuned], self.trainable.weights)

    def gradient(self):
        return flat(self.train_step.gradient(1)[0])

    def slope(self, loss):
        return torch.autograd.grad(loss, self.tuned)

    def states(self, net, example):
        hidden = net(torch.tensor([example.tokens]), output_hidden_states=True).hidden_states
        return hidden[LAYER + 1][0, example.scored]

    def nll(self, examples):
        return -torch.cat([stock_log_probs(self.net, example) for example in examples]).mean()

    def npo(self, probe_weight=0):
        now, then = (
            torch.stack([stock_log_probs(net, example).sum() for example in self.forget])
            for net in (self.net, self.start)
        )
        z = torch.stack([self.states(self.net, example).mean(0) for example in self.forget])
        fooled = cross_entropy(self.probe.classifier(z), torch.zeros(4, dtype=torch.long))
        return -20 * logsigmoid(-0.1 * (now - then)).mean() + probe_weight * fooled

    def sharpness_aware(self, rho, probe_weight=0):
        slope = self.slope(self.npo(probe_weight))
        for parameter, part in zip(self.tuned, slope, strict=True):
            parameter.data += rho * part / flat(slope).norm()
        return self.slope(self.npo(probe_weight))


def assert_same(found, expected):
    assert (found - expected).norm() < 2e-4 * expected.norm()


def test_npo_starts_at_its_closed_form(tiny):
    case = Case(tiny("llama"), "npo", moved=0, retain_weight=0.0)
    gradient, row = case.train_step.gradient(0)
    assert row["forget_loss"] == pytest.approx(20 * math.log(2), 1e-5)
    summed = torch.stack([stock_log_probs(case.net, e).sum() for e in case.forget]).mean()
    assert_same(flat(gradient), flat(case.slope(summed)))


@pytest.mark.parametrize("method", ["npo", "simnpo", "graddiff", "sam-npo"])
def test_baselines_follow_their_equations(tiny, method):
    case = Case(tiny("llama"), method)
    retaining = flat(case.slope(case.nll(case.retain)))
    losses = torch.stack([case.nll([example]) for example in case.forget])
    forgetting = {
        "npo": lambda: case.slope(case.npo()),
        "simnpo": lambda: case.slope(-2 / 4.5 * logsigmoid(4.5 * (losses + math.log(1e-9))).mean()),
        "graddiff": lambda: case.slope(-case.nll(case.forget)),
        "sam-npo": lambda: case.sharpness_aware(0.01),
    }[method]()
    assert_same(case.gradient(), flat(forgetting) + retaining)


def test_simnpo_bends_at_the_aim_and_a_memorised_row_is_weighed_up(taught):
    case = Case(taught, "simnpo", moved=0, retain_weight=0.0, aim=0.15)
    losses = torch.stack([case.nll([example]) for example in case.forget])
    weights = 0.5 / (1 - (-losses).exp()).detach()
    assert weights.min() > 5
    loss = -2 / 4.5 * (weights * logsigmoid(4.5 * (losses + math.log(0.15)))).mean()
    expected = flat(case.slope(loss))
    assert (case.gradient() - expected).norm() < 0.01 * expected.norm()


def test_a_row_that_is_done_gets_no_gradient(tiny):
    case = Case(tiny("llama"), "graddiff", retain_weight=0.0, aim=0.15)
    assert not case.gradient().any()


def test_npo_never_fades_below_gradient_ascent(tiny):
    case = Case(tiny("llama"), "npo", retain_weight=0.0)
    case.train_step._rows.start += 80  # as if each answer had fallen by that much
    assert_same(case.gradient(), flat(case.slope(-case.nll(case.forget))))


def test_rmu_follows_its_equations(tiny):
    case = Case(tiny("llama"), "rmu")
    assert [name.split(".", 2)[2] for name in case.trainable.tuned()] == [
        f"{layer}.mlp.down_proj.weight" for layer in (0, 1)
    ]
    vector = case.objective.vector
    away = torch.cat([case.states(case.net, e) - vector for e in case.forget])
    drift = torch.cat([case.states(case.net, e) - case.states(case.start, e) for e in case.retain])
    loss = (away.square().sum(1).mean() + 3 * drift.square().sum(1).mean()) / vector.square().sum()
    assert_same(case.gradient(), flat(case.slope(loss)))


@pytest.mark.parametrize("projection", ["tensor", "global"])
def test_prism_follows_its_equations_and_restores_the_weights(tiny, projection):
    case = Case(tiny("llama"), "prism", projection=projection)
    retaining, before = case.slope(case.nll(case.retain)), case.trainable.copy()
    forgetting = case.sharpness_aware(0.008, probe_weight=0.05)
    pairs = zip(forgetting, retaining, strict=True)
    pairs = [(flat(forgetting), flat(retaining))] if projection == "global" else pairs
    across = flat([f - r * (f * r).sum() / (r.square().sum() + 1e-6) for f, r in pairs])
    found, retaining = case.gradient(), flat(retaining)
    assert_same(found, across + 2.5 * retaining)
    assert abs(torch.cosine_similarity(found - 2.5 * retaining, retaining, dim=0)) < 1e-4
    assert_close(case.trainable.weights, before, atol=0, rtol=0)


@pytest.mark.parametrize("off", [{"rho": 0.0}, {"probe_weight": 0.0}, {"projection": "none"}])
def test_each_part_of_prism_changes_the_gradient(tiny, off):
    whole, partial = (Case(tiny("llama"), "prism", **changes).gradient() for changes in ({}, off))
    assert (whole - partial).norm() > 1e-3 * whole.norm()


def test_prism_without_its_parts_is_npo(tiny):
    bare = {"rho": 0.0, "probe_weight": 0.0, "projection": "none", "retain_weight": 1.0}
    case = Case(tiny("llama"), "prism", **bare)
    assert_same(case.gradient(), flat(case.slope(case.npo() + case.nll(case.retain))))


def test_the_leash_adds_half_the_squared_change_in_log_probability(tiny):
    held, free = (
        Case(tiny("llama"), "npo", regularized=on, text_weight=7.0) for on in (True, False)
    )
    now, then = (
        torch.cat([stock_log_probs(net, example) for example in held.forget])
        for net in (held.net, held.start)
    )
    expected = flat(held.slope(7 * (now - then).square().mean() / 2))
    assert_same(held.gradient() - free.gradient(), expected)


def test_the_probes_attack_is_the_worst_case_of_a_linear_model():
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0, 0.0], [3.0, -4.0]])
    loss = robust_loss(layer, torch.tensor([[1.0, 1.0]]), torch.tensor([1]))
    # The margin is 3 - 4, and a step of 0.01 in each coordinate takes 0.07 more.
    expected = math.log1p(math.exp(1)) + 0.4 * math.log1p(math.exp(1.07)) + 7e-4
    assert loss.item() == pytest.approx(expected, 1e-6)


def test_the_probe_finds_a_planted_difference_at_any_scale():
    torch.manual_seed(0)
    retain, forget = 500 * torch.randn(300, 8), 500 * (torch.randn(60, 8) + 6 * torch.eye(8)[0])
    classifier = fit_classifier(retain[:200], forget[:10], 0)
    assert (classifier(retain[200:]).argmax(1) == 0).float().mean() > 0.9
    assert (classifier(forget[10:]).argmax(1) == 1).float().mean() > 0.9
