"""The target search and the write, against their equations written out on a stock GPT-2."""

import pytest
import torch
from torch.nn.functional import cosine_similarity

from support import load, stock
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.edit import EditSettings
from tllm.ops.edit.facts.prompts import PromptVariant, Subject
from tllm.ops.edit.locate.targets import TargetFinder
from tllm.ops.edit.locate.writing import write_shifts
from tllm.ops.edit.settings import make_plan
from tllm.ops.edit.statistics import Statistics
from tllm.ops.edit.weights import Weights

LAYERS = (1, 2)
# Both are diagonal, so their inverses and eigenvectors are plain to see.
COVARIANCE, FISHER = torch.logspace(-2, 0, 96), torch.logspace(-1, 1, 32)
STATISTICS = Statistics(
    dict.fromkeys(LAYERS, COVARIANCE.diag()), dict.fromkeys(LAYERS, FISHER.rsqrt().diag())
)


def subject(name, target):
    variants = [PromptVariant([*lead, name, 7], target, len(lead)) for lead in ([5], [80, 41])]
    return Subject(variants, variants, [9, name])


SUBJECTS = [subject(100, [300]), subject(150, [310, 20]), subject(200, [320])]


def opened(folder, **settings):
    model = load(folder)
    plan = make_plan(EditSettings(layers=LAYERS, **settings), model.architecture, len(SUBJECTS))
    return model, plan, stock(folder).requires_grad_(False)


def read(net, variant, layer):
    """The MLP's key and the block's output, at the subject."""
    keys, projection = [], net.transformer.h[layer].mlp.c_proj
    with projection.register_forward_pre_hook(lambda _, x: keys.append(x[0])):
        states = net(torch.tensor([variant.prompt]), output_hidden_states=True).hidden_states
    return keys[0][0, variant.at], states[layer + 1][0, variant.at]


def keys_of(net, one, layer):
    return torch.stack([read(net, variant, layer)[0] for variant in one.keyed])


def log_probs(net, tokens, at, shifts):
    """With each layer's shift added to its output at one position."""
    place = torch.eye(len(tokens))[at, :, None]
    hooks = [
        net.transformer.h[layer].register_forward_hook(lambda _, i, out, s=shift: out + place * s)
        for layer, shift in shifts.items()
    ]
    logits = net(torch.tensor([tokens])).logits[0]
    for hook in hooks:
        hook.remove()
    return logits.log_softmax(1)


def target_log_probs(net, one, shifts):
    found = [
        log_probs(net, v.tokens, v.at, shifts)[range(-len(v.target), 0), v.target]
        for v in one.fitted
    ]
    return torch.cat(found)


def assert_near(found, expected, share):
    assert (found - expected).norm() < share * expected.norm()


@pytest.mark.parametrize(("method", "clip"), [("memit", 0.4), ("eamet", 0.4), ("eamet", None)])
def test_the_papers_search_is_adam_on_its_loss(tiny, method, clip):
    model, plan, net = opened(
        tiny(), method=method, recipe="paper", steps=4, clip=clip, reference=True
    )
    top, expected = LAYERS[-1], []
    keys = torch.stack([keys_of(net, one, top).mean(0) for one in SUBJECTS])
    for index, one in enumerate(SUBJECTS):
        state, start = read(net, one.fitted[0], top)[1], log_probs(net, one.probe, 1, {})[-1]
        size, key_size = state.norm(), keys[index].norm()
        limit = clip * size if clip else 4.5 * key_size
        shift = (
            ((method == "eamet") * min(key_size, limit) * state / size).detach().requires_grad_()
        )
        adam = torch.optim.Adam([shift], lr=0.17 * size.item() / 32**0.5)
        for _ in range(4):
            now = log_probs(net, one.probe, 1, {top: shift})[-1]
            loss = -target_log_probs(net, one, {top: shift}).mean()
            loss += (method == "memit") * 0.5 * shift.norm() / size**2
            loss += 0.0625 * now.exp() @ (now - start)
            if method == "eamet" and index:
                a = cosine_similarity(keys[index], keys[:index])
                b = cosine_similarity(shift, torch.stack(expected))
                p, q = (a / 0.07).softmax(0), (b / 0.07).softmax(0)
                loss += 2 * p @ (p / q).log() + 8 * p @ (a - b) ** 2
            adam.zero_grad()
            loss.backward()
            adam.step()
            shift.data *= min(1, limit / shift.data.norm())
        expected.append(shift.detach())
    found = TargetFinder(model, SUBJECTS, plan, STATISTICS).find(ResumeState())
    assert_near(found[:, 0], torch.stack(expected), 1e-3)


def test_a_small_drift_budget_is_spent_along_the_natural_gradient(tiny):
    """Where the loss is linear, the best δ at a cost of Σ δᵀGδ / 2s is a multiple of -s G⁻¹∇."""
    model, plan, net = opened(tiny(), method="memit", drift_budget=3e-9)
    found = TargetFinder(model, SUBJECTS, plan, STATISTICS).find(ResumeState())
    for one, shifts in zip(SUBJECTS, found, strict=True):
        zeros = torch.zeros(2, 32, requires_grad=True)
        logs = target_log_probs(net, one, dict(zip(LAYERS, zeros, strict=True)))
        (slope,) = torch.autograd.grad(((-logs.exp()).log1p() - logs).mean(), zeros)
        keys = torch.stack([keys_of(net, one, layer).mean(0) for layer in LAYERS])
        rarity = (keys**2 / COVARIANCE).sum(1, keepdim=True)
        best = -rarity * slope / FISHER
        cost = (best**2 * FISHER / (2 * rarity)).sum()
        assert_near(shifts, best * (1e-9 / cost).sqrt(), 1e-2)


@pytest.mark.parametrize("method", ["memit", "alphaedit"])
@pytest.mark.parametrize("recipe", ["paper", "tllm"])
def test_the_write_solves_each_layer_in_turn(tiny, method, recipe):
    model, plan, net = opened(tiny(), method=method, recipe=recipe, covariance_weight=200)
    edited, kept, paper = SUBJECTS[:2], SUBJECTS[2:], recipe == "paper"
    shifts = torch.randn(2, 1 if paper else 2, 32, generator=torch.Generator().manual_seed(0))
    weights = Weights(model, open_checkpoint(tiny()), "float32")
    write_shifts(model, weights, edited, shifts, kept, plan, STATISTICS, ResumeState())

    def states():
        return torch.stack([read(net, one.fitted[0], LAYERS[-1])[1] for one in edited])

    goals, threshold = states() + shifts[:, 0], 0.7 * COVARIANCE.median()
    for index, layer in enumerate(LAYERS):
        residuals = (goals - states()) / (2 - index) if paper else 1.3 * shifts[:, index]
        keys = torch.stack([keys_of(net, one, layer) for one in SUBJECTS])
        means, every = keys.mean(1), keys.flatten(0, 1)
        gram, cross = means.T @ means if paper else every.T @ every / 2, means[:2].T @ residuals
        if method == "memit":
            update = torch.linalg.solve(200 * COVARIANCE.diag() + gram, cross)
        else:
            null = COVARIANCE.lt(threshold).float().diag()
            update = torch.linalg.solve(null @ gram + 200 * threshold * torch.eye(96), null @ cross)
        matrix = net.transformer.h[layer].mlp.c_proj.weight
        assert_near(model.matrix(layer).T - matrix, update, 1e-3)
        matrix += update
