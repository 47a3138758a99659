import math
from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from support import formatter, load, stock, stock_log_probs, tllm, write_rows
from tllm.ops.align.noise import NoiseSettings, losses
from tllm.ops.align.noise.items import Noiser, label_sets, read_items
from tllm.ops.align.noise.method import Denoising
from tllm.ops.align.noise.perturbing import perturb
from tllm.ops.align.noise.settings import KINDS
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.trainable import TrainableModel

TEXT = "Please classify the following review as good or bad: {input}"
ROWS = [
    {"task": task, "instruction": instruction, "input": thing, "target": target}
    for thing, targets in (("Rome", ("big", "no")), ("harp", ("small", "yes")))
    for (task, instruction), target in zip(
        {"size": "Give the size", "sound": "Does it ring"}.items(), targets, strict=True
    )
] * 5


def logs(*chances):
    return torch.tensor([chances]).log()


@given(st.sampled_from(KINDS), st.integers(0, 999), st.floats(0.05, 1))
def test_noise_is_seeded_changes_the_text_and_spares_fields_and_labels(kind, seed, strength):
    first, second = (perturb(TEXT, kind, strength, Random(seed), {"good", "bad"}) for _ in "12")
    assert first == second != TEXT
    assert all(word in first for word in ("{input}", " good ", " bad"))


def test_the_published_loss_has_its_closed_forms():
    noisy, clean, other = logs(0.5, 0.5), logs(0.8, 0.2), logs(0.1, 0.9)
    assert losses.published(clean, noisy, other).item() == pytest.approx(math.log(0.75))
    assert losses.published(other, noisy, clean).item() == pytest.approx(-math.log(0.75))
    assert losses.published(clean, noisy, clean).item() == 0


@given(st.integers(0, 999))
def test_the_default_loss_is_bounded_below(seed):
    found = (30 * torch.randn(3, 2, 5, generator=torch.Generator().manual_seed(seed))).log_softmax(
        2
    )
    assert losses.token_losses(list(found), [0, 1], NoiseSettings(cap=2)).min() >= -2 - 1e-5


def test_the_contrast_spares_a_target_s_ending_once_its_label_is_far_enough_apart():
    own = torch.tensor([[0.999, 0.001], [0.2, 0.8]]).log()
    other = torch.tensor([[0.001, 0.999], [0.3, 0.7]]).log().requires_grad_()
    found = [own, own, other]
    loss = losses.token_losses(found, [0, 1], NoiseSettings(loss="bounded", cap=5)).sum()
    assert loss.item() == pytest.approx(-2 * math.log(0.999 * 0.8) - 5)
    assert not torch.autograd.grad(loss, other)[0].any()


def first_step(folder, step=0, **settings):
    items = read_items(ROWS[:4])
    noiser = Noiser(formatter(folder), NoiseSettings(**settings), label_sets(items))
    plan = replace(TrainPlan.constant(4, 1e-3), batch_size=4)
    trainable = TrainableModel(load(folder), plan, 0)
    gradient, row = Denoising(trainable, items, noiser, plan, 0).gradient(step)
    return row["loss"], gradient, [noiser.example(item, closed=True) for item in items]


def test_mu_0_is_noisy_sft_and_sft_is_the_stock_loss(tiny):
    assert_close(
        first_step(tiny(), loss="consistency", mu=0)[1], first_step(tiny(), loss="noisy-sft")[1]
    )
    loss, _, examples = first_step(tiny(), loss="sft")
    wanted = -torch.cat([stock_log_probs(stock(tiny()), example) for example in examples]).mean()
    assert loss == pytest.approx(wanted.item(), abs=1e-5)


def test_the_default_sees_noise_in_the_last_quarter_of_its_steps(tiny):
    for step, loss in ((2, "sft"), (3, "consistency")):
        assert_close(first_step(tiny(), step)[1], first_step(tiny(), step, loss=loss)[1])


def stock_loss(net, noiser, rows, name):
    """The loss of a batch of two rows, each of which is the other's unrelated one."""

    def predicted(item, instruction, labels):
        example = noiser.example(replace(item, instruction=instruction), closed=True)
        tokens = example.tokens[: example.scored[0]] + labels[:-1]
        return Categorical(logits=net(torch.tensor([tokens])).logits[0, -len(labels) :])

    targets = [noiser.example(row, closed=True).labels for row in rows]
    clean, noisy, other, fit = [], [], [], []
    for row, unrelated, labels in zip(rows, rows[::-1], targets, strict=True):
        clean.append(predicted(row, row.instruction, labels))
        noisy.append(predicted(row, row.noisy[0], labels))
        other.append(predicted(unrelated, unrelated.instruction, labels))
        fit.append(-sum(x[-1].log_prob(torch.tensor(labels)) for x in (clean, noisy)))
    fit = torch.cat(fit)
    near, far = (
        torch.stack([kl_divergence(*pair).sum() for pair in zip(noisy, side, strict=True)])
        for side in (clean, other)
    )
    if name == "published":
        return (near - far).mean()
    if name == "released":
        shared = min(map(len, targets))
        gap = 0
        for own in (0, 1):
            ends = (Categorical(logits=x.logits[:shared]) for x in (clean[1 - own], noisy[own]))
            gap += kl_divergence(clean[own], noisy[own]).mean() - kl_divergence(*ends).mean()
        contrast = 1000 * gap.clamp(max=0).exp()
        return fit.mean() + contrast * min(1, (fit.mean() / contrast).item())
    pushed = far.clamp(max=noiser.settings.cap).sum() if name == "bounded" else 0
    return (fit.sum() + noiser.settings.mu * (near.sum() - pushed)) / len(fit)


@pytest.mark.parametrize("name", ["bounded", "published", "released", "consistency"])
def test_each_loss_and_its_gradient_follow_the_equation_on_the_stock_model(tiny, name):
    rows = read_items([ROWS[0] | {"noisy": "Gvie teh size"}, ROWS[1] | {"noisy": "Deos it rnig"}])
    noiser = Noiser(formatter(tiny()), NoiseSettings(loss=name, mu=0.7, cap=50), {})
    trainable, net = TrainableModel(load(tiny()), TrainPlan.constant(1, 1e-3), 0), stock(tiny())
    plan = replace(TrainPlan.constant(1, 1e-3), batch_size=2)
    gradient, row = Denoising(trainable, rows, noiser, plan, 0).gradient(0)
    wanted = stock_loss(net, noiser, rows, name)
    assert row["loss"] == pytest.approx(wanted.item(), abs=1e-4)
    slopes = torch.autograd.grad(wanted, list(net.parameters()))
    assert_close(list(gradient), list(slopes), atol=1e-4, rtol=1e-3)


def test_a_long_row_loses_input_and_never_its_target(tiny):
    (item,) = read_items([ROWS[0] | {"input": "word " * 400}])
    words = formatter(tiny())
    example = Noiser(words, NoiseSettings(), {}).example(item, closed=False)
    assert len(example.tokens) <= 160
    assert words.encoder.decode(example.labels).strip() == "big"


# The default spends only a quarter of its steps on the KL term.
@pytest.mark.parametrize(("loss", "kl_left"), [(["--loss", "consistency"], 0.5), ([], 0.75)])
def test_tuning_raises_noisy_accuracy(tiny, tmp_path, loss, kl_left):
    flags = ["--model", tiny("llama"), "--steps", 30, "--lr", 0.01, "--out", tmp_path / "out"]
    data = write_rows(tmp_path / "d.jsonl", ROWS)
    result = tllm("align", "noise", "--data", data, "--eval-data", data, *flags, *loss).result
    found = result["metrics"]
    assert found["noisy_accuracy"] > 0.85 > found["noisy_accuracy_before"]
    assert found["kl"] < kl_left * found["kl_before"]
    assert {row["noise"] for row in result["details"]["table"]} == {"clean", *KINDS}


UNNAMED = [{key: value for key, value in row.items() if key != "task"} for row in ROWS]


@pytest.mark.parametrize(("rows", "cause"), [(ROWS[::2], "all rows have"), (UNNAMED, "'task' is")])
def test_only_named_tasks_are_contrasted(tiny, tmp_path, rows, cause):
    flags = ["--model", tiny(), "--data", write_rows(tmp_path / "d.jsonl", rows), "--steps", 1]
    flags += ["--out", tmp_path / "out"]
    ran = tllm("align", "noise", *flags, "--loss", "bounded")
    assert (ran.status, cause in ran.stderr) == (2, True)
    assert tllm("align", "noise", *flags).result["details"]["plan"]["loss"] == "staged"
