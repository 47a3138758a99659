"""Each fast stage against a plain one."""

import pytest
import torch
from torch.testing import assert_close

from support import CONFIGS, FACTS, load, stock
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.edit import EditSettings
from tllm.ops.edit.facts.prompts import PromptBuilder, PromptVariant
from tllm.ops.edit.facts.records import read_facts
from tllm.ops.edit.locate import passes
from tllm.ops.edit.locate.head import Head, TextLoss
from tllm.ops.edit.locate.targets import TargetFinder
from tllm.ops.edit.locate.word_ends import with_word_ends
from tllm.ops.edit.settings import make_plan
from tllm.ops.edit.statistics import Statistics, covariances, whiteners, with_ridge

TEXT = torch.randint(2, 400, (30, 24), generator=torch.Generator().manual_seed(0)).tolist()
# One subject has two facts, and another is the start of it.
MORE = [
    {"subject": "Mara Quill", "prompt": "Mara Quill lives in", "target": "Rome"},
    {"subject": "Mara", "prompt": "Mara Quill is", "target": "green"},
]


def find(folder, **choices):
    model = load(folder)
    plan = make_plan(
        EditSettings(steps=4, layers=(1, 2), drift_budget=1, **choices), model.architecture, 5
    )
    builder = PromptBuilder(Encoder(model.tokenizer), 160, None)
    subjects = builder.subjects(read_facts(FACTS + MORE), ["It rained. "], finish=True)
    ridged = {n: with_ridge(c) for n, c in covariances(model, TEXT, plan.layers).items()}
    statistics = Statistics(ridged, whiteners(model, TEXT, plan.layers))
    return TargetFinder(model, subjects, plan, statistics).find(ResumeState())


@pytest.mark.parametrize(
    ("family", "recipe"),
    [*((name, "tllm") for name in CONFIGS), ("gpt2", "paper"), ("llama", "paper")],
)
def test_batched_targets_equal_the_one_at_a_time_reference(tiny, family, recipe):
    fast = find(tiny(family), method="memit", recipe=recipe)
    plain = find(tiny(family), method="memit", recipe=recipe, reference=True)
    assert plain.flatten(1).norm(dim=1).min() > 0
    assert (fast - plain).norm() < 2e-3 * plain.norm()


def test_eamet_differs_from_memit_only_by_its_terms(tiny):
    memit = find(tiny(), method="memit")
    assert_close(find(tiny(), alignment_weight=0), memit, atol=0, rtol=0)
    aligned = find(tiny(), alignment_weight=1)
    assert_close(aligned[0], memit[0], atol=1e-4, rtol=1e-3)  # the first has none before it
    assert (aligned[-1] - memit[-1]).norm() > 0.02 * memit[-1].norm()


def test_running_out_of_memory_changes_no_target(tiny, monkeypatch):
    expected, logits = find(tiny(), method="memit"), passes.PackedPass.logits

    def cramped(self, shifts, rows):
        if shifts.shape[1] > 1:
            raise torch.OutOfMemoryError
        return logits(self, shifts, rows)

    monkeypatch.setattr(passes.PackedPass, "logits", cramped)
    assert_close(find(tiny(), method="memit"), expected, atol=1e-3, rtol=1e-3)


def test_covariance_is_the_plain_mean_over_tokens(tiny):
    sequences = [*TEXT, TEXT[0], TEXT[0][:7], TEXT[1][:1]]
    plain, keys = stock(tiny()), []
    plain.transformer.h[2].mlp.c_proj.register_forward_pre_hook(lambda _, x: keys.append(x[0][0]))
    for sequence in sequences:
        plain(torch.tensor([sequence]))
    k = torch.cat(keys)
    assert_close(
        covariances(load(tiny()), sequences, [2])[2], k.T @ k / len(k), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("family", CONFIGS)
def test_the_finishing_shortcut_equals_editing_the_last_matrix(tiny, family):
    model, head = load(tiny(family)), Head(load(tiny(family)))
    update = 0.1 * torch.randn(32, 96, generator=torch.Generator().manual_seed(0))
    features = head.features(TEXT[:2], [3, 3], "")
    model.matrix(3).add_(update)
    expected = model.net(torch.tensor(TEXT[:2])).logits[:, -3:].flatten(0, 1)
    some = torch.tensor([3, 50, 99])
    found = head.logits(features, slice(None), features.keys @ update.T, some)
    assert_close(found, expected[:, some], atol=2e-4, rtol=1e-4)


def test_the_text_loss_shortcut_equals_the_stock_loss(tiny):
    model, text = load(tiny()), torch.tensor(TEXT)
    update = 0.1 * torch.randn(32, 96, generator=torch.Generator().manual_seed(0))
    found = TextLoss(Head(model), TEXT).rise(update)
    before = model.net(text, labels=text).loss
    model.matrix(3).add_(update)
    assert found == pytest.approx((model.net(text, labels=text).loss - before).item(), abs=1e-4)
    assert abs(found) > 1e-3


@pytest.mark.parametrize(
    ("target", "ended"), [(" Rome", " Rome, the"), (" 42", " 42 the"), (" Rome!", " Rome!")]
)
def test_a_target_neither_runs_on_nor_repeats_itself(tiny, target, ended):
    model = load(tiny())
    encoder, norm = Encoder(model.tokenizer), model.net.transformer.ln_f
    tokens = encoder.ids(target)
    # Whatever the text, this model would rather repeat, then run on, then go on with ", the".
    liked = [tokens[0], *(encoder.ids(text)[0] for text in ("o", ",", " the"))]
    norm.weight.zero_()
    norm.bias.copy_(torch.eye(32)[0])
    model.net.lm_head.weight[liked, 0] = torch.tensor([9.0, 8, 7, 6])
    (found,) = with_word_ends(model, [PromptVariant(TEXT[0], tokens, 0)])
    assert encoder.decode(found.target) == ended
