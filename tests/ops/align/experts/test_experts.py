import json
import shutil
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForSequenceClassification

from support import (
    FORGET,
    RETAIN,
    ROOT,
    examples_of,
    make_model,
    make_tokenizer,
    stock,
    stock_answer,
    tllm,
    write_rows,
)
from tllm.ops.align.experts import ExpertSettings, bundle_experts
from tllm.ops.align.experts.bundle import Blend, open_bundle
from tllm.ops.align.experts.extraction import compress, pcb
from tllm.ops.align.experts.mixing import load_mixer
from tllm.ops.align.experts.preferences import (
    between,
    grid,
    hypervolume,
    normalised,
    route,
    tchebycheff,
)
from tllm.ops.align.experts.routers import RouterTraining, reweighted
from tllm.ops.align.experts.scoring import blended_sums
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.examples import Example

TOKENS = torch.tensor([[5, 80, 200, 41, 7, 99]])
SAMPLE = ROOT / "tests/samples/v1/experts"


def adapter(base, folder, seed, **config):
    torch.manual_seed(seed)
    targets = ["c_attn", "c_fc"]
    settings = {"r": 2, "lora_alpha": 1, "target_modules": targets, "init_lora_weights": False}
    config = LoraConfig(fan_in_fan_out=True, **settings | config)
    get_peft_model(stock(base), config).save_pretrained(folder)
    return folder


def mixer_of(folder):
    bundle = open_bundle(folder, None)
    return load_mixer(bundle, load_model(bundle.base, RunOptions(device="cpu")))


def logits(mixer, preference, mixture):
    ((_, speaking),) = mixer.ensemble(mixer.description.blends(preference, mixture))
    with speaking():
        return mixer.model.net(TOKENS).logits


def peft_model(base, folder):
    return PeftModel.from_pretrained(stock(base), folder).merge_and_unload().eval()


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    """A base, two random adapters, and their bundle."""
    folder = tmp_path_factory.mktemp("pair")
    experts = {
        "a": adapter(tiny(), folder / "a", 1),
        "b": adapter(tiny(), folder / "b", 2, use_rslora=True, target_modules=["c_fc", "c_proj"]),
    }
    return tiny(), experts, bundle_experts(experts, folder / "bundle").output


@pytest.fixture(scope="module")
def routed(tiny, tmp_path_factory):
    """A bundle of two tuned experts with routers, the result that made it, and its rewards."""
    folder, flags, rewards = tmp_path_factory.mktemp("routed"), [], []
    for name, rows in (("quill", FORGET), ("vesper", RETAIN)):
        file = write_rows(folder / f"{name}.jsonl", rows * 4)
        tuning = ["--data", file, "--steps", 15, "--lr", 0.02, "--adapter", "--lora-rank", 4]
        tllm("align", "sft", "--model", tiny("llama"), *tuning, "--out", folder / name)
        flags += ["--expert", f"{name}={folder / name}"]
        rewards += ["--reward", f"{name}={file}"]
    ran = tllm("align", "experts", *flags, *rewards, "--steps", 8, "--out", folder / "bundle")
    assert ran.status == 0, ran.stderr
    return folder / "bundle", ran.result, rewards


def test_the_svd_loses_the_discarded_singular_values():
    update = torch.randn(30, 20, generator=torch.Generator().manual_seed(0)).double()
    lost = (update - compress(update, 6).dense).square().sum()
    assert lost.item() == pytest.approx((np.linalg.svd(update.numpy())[1][6:] ** 2).sum())
    large = torch.randn(600, 5) @ torch.randn(5, 700)
    assert_close(compress(large, 5).dense, large, atol=1e-3, rtol=0)


def test_pcb_follows_its_formula():
    updates = np.random.default_rng(0).normal(size=(2, 400))

    def unit(x):
        return (x - x.min()) / (x.max() - x.min())

    sizes = [np.clip(abs(t), *np.quantile(abs(t), [0.01, 0.99])) for t in updates]
    scores = [
        np.exp(2 * unit(a) ** 2) * np.tanh(t * updates.sum(0))
        for a, t in zip(sizes, updates, strict=True)
    ]
    shares = np.array([unit(np.maximum(s, np.quantile(s, 0.1))) for s in scores])
    wanted = (shares * np.sign(updates) * sizes).sum(0) / np.maximum(shares.sum(0), 1e-12)
    assert pcb(list(torch.tensor(updates).float())).numpy() == pytest.approx(wanted, abs=1e-3)


def test_routing_takes_the_enclosing_neighbours():
    assert route([(0, 1), (0.1, 0.9), (1, 0)], (0.3, 0.7)) == pytest.approx([0, 7 / 9, 2 / 9])


@given(st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any))
def test_routing_reproduces_any_preference(weights):
    stored, wanted = grid(3, 1) + between(3), normalised(weights)
    shares = np.array(route(stored, wanted))
    assert shares.min() >= 0
    assert shares @ np.array(stored) == pytest.approx(wanted, abs=1e-7)


@given(st.lists(st.tuples(*[st.integers(-1, 4)] * 3), max_size=6))
def test_hypervolume_counts_dominated_cells(points):
    cells = product(range(1, 5), repeat=3)
    wanted = sum(any(np.all(np.array(point) >= cell) for point in points) for cell in cells)
    assert hypervolume(points, (0, 0, 0)) == wanted


def test_the_objectives_weights_reach_their_fixed_point():
    weights = preference = torch.tensor([0.8, 0.2])
    for _ in range(200):
        weights = reweighted(weights, preference, torch.tensor([0.5, 0.5]))
    assert weights.tolist() == pytest.approx([0.71095, 0.28905], abs=1e-5)


def test_the_tchebycheff_score_is_the_worst_weighted_shortfall():
    assert tchebycheff((0.8, 0.2, 0), (0.9, 0.5, -9)) == pytest.approx(-0.2 * 0.5)
    assert tchebycheff((0.8, 0.2, 0), (1.1, 1.5, -9)) == pytest.approx(0.8 * 0.1)


def test_a_one_hot_preference_is_that_adapter(pair):
    base, experts, bundle = pair
    for point, folder in zip(grid(2, 1), experts.values(), strict=True):
        wanted = peft_model(base, folder)(TOKENS).logits
        assert_close(logits(mixer_of(bundle), point, "hoe"), wanted, atol=1e-4, rtol=0)


def test_the_exported_soup_is_the_mean_of_the_weights(pair, tmp_path):
    base, experts, bundle = pair
    flags = ["--model", bundle, "--preference", "a=30%,b=0.7"]
    ran = tllm("align", "experts", "export", *flags, "--out", tmp_path / "out")
    assert ran.result["metrics"]["logit_error"] < 1e-4
    a, b = (peft_model(base, folder).state_dict() for folder in experts.values())
    assert_close(stock(tmp_path / "out").state_dict(), {k: 0.3 * a[k] + 0.7 * b[k] for k in a})
    said = tllm("generate", *flags, "--mixture", "soup", "--max-new-tokens", 12, "Hi").result
    assert said["text"] == stock_answer(tmp_path / "out", "Hi")


def test_mod_is_the_normalised_geometric_mean(pair):
    base, experts, bundle = pair
    mixer, (example,) = mixer_of(bundle), examples_of(base, FORGET[:1])
    a, b = (
        peft_model(base, f)(torch.tensor([example.tokens])).logits[0].softmax(1)
        for f in experts.values()
    )
    mean = a**0.25 * b**0.75
    wanted = sum(
        (mean[at - 1, example.tokens[at]] / mean[at - 1].sum()).log() for at in example.scored
    )
    ensemble = mixer.ensemble(mixer.description.blends((0.25, 0.75), "mod"))
    assert_close(blended_sums(mixer.model, [example], ensemble)[0], wanted)


def test_full_checkpoints_give_their_low_rank_update_back(pair, tmp_path):
    base, experts, _ = pair
    for name, folder in experts.items():
        merged = peft_model(base, folder)
        merged.transformer.ln_f.bias.data += 0.01 * (name == "b")
        merged.save_pretrained(shutil.copytree(base, tmp_path / name))
    full, settings = {name: tmp_path / name for name in experts}, ExpertSettings(rank=2, prune=0)
    result = bundle_experts(full, tmp_path / "out", model=base, settings=settings)
    wanted = stock(tmp_path / "a")(TOKENS).logits
    assert_close(logits(mixer_of(result.output), (1, 0), "hoe"), wanted, atol=1e-4, rtol=0)
    (warning,) = result.warnings
    assert "'b'" in warning
    assert "ln_f.bias" in warning
    pruned = bundle_experts(full, tmp_path / "pruned", model=base, settings=ExpertSettings(rank=2))
    assert pruned.metrics["update_lost"] > result.metrics["update_lost"]


def test_routers_beat_the_soup_and_scores_follow_the_preference(routed, tmp_path):
    bundle, built, rewards = routed
    assert built["metrics"]["tchebycheff"] > built["metrics"]["tchebycheff_soup"]
    ran = tllm(
        "align", "experts", "sweep", "--model", bundle, *rewards, "--plot", tmp_path / "f.png"
    )
    hoe, _, soup, _ = ran.result["details"]["table"]
    assert hoe["spearman"] > 0.85
    assert hoe["hypervolume"] > soup["hypervolume"]
    assert ran.result["details"]["scores"][0]["mod"][0] == pytest.approx(1)
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")


def test_routers_learn_from_a_function_and_a_reward_model(pair, tmp_path):
    _, experts, _ = pair
    config = AutoConfig.from_pretrained(pair[0], num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "judge")
    make_tokenizer().save_pretrained(tmp_path / "judge")
    (tmp_path / "r.py").write_text("def reward(prompt, response):\n    return response.count('e')")
    prompts = write_rows(tmp_path / "p.jsonl", FORGET + RETAIN)
    result = bundle_experts(
        experts,
        tmp_path / "out",
        rewards={"a": str(tmp_path / "r.py"), "b": str(tmp_path / "judge")},
        prompts=str(prompts),
        settings=ExpertSettings(steps=2, max_new_tokens=5),
    )
    mixer = mixer_of(result.output)
    assert all(router[mixer.layers[0]][:, :-1].any() for router in mixer.routers)


def test_a_router_makes_the_better_judged_answer_likelier():
    mixer, answers = mixer_of(SAMPLE), [Example([5, *x], [1, 2]) for x in ([80, 200], [41, 7])]
    rewards = SimpleNamespace(
        texts={},
        judges={0: None, 1: None},
        prompts=[None] * 2,
        # The first judge prefers the first answer, and the second is indifferent.
        answers=lambda *_: (answers, {0: [3.0, 1.0], 1: [5.0, 5.0]}),
    )
    scale = SimpleNamespace(zeros=[0, 0], spans=[1, 1])

    @torch.no_grad()
    def lead():
        ensemble = mixer.ensemble(((1.0, Blend(routers=((0, 1.0),))),))
        return torch.sub(*blended_sums(mixer.model, answers, ensemble))

    before = lead()
    RouterTraining(mixer, rewards, scale, ExpertSettings(steps=2), 0).train(0)
    assert lead() > before + 0.03


def test_experts_that_do_not_belong_together_are_refused_by_name(pair, tiny, tmp_path):
    base, experts, bundle = pair
    other = make_model(tmp_path / "other", seed=1)
    retokenised = shutil.copytree(experts["b"], tmp_path / "words")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["zork"])
    tokenizer.save_pretrained(retokenised)
    cases = {
        "another base": adapter(other, tmp_path / "foreign", 1),
        "too far": other,
        "another architecture": tiny("llama"),
        "use_dora": adapter(base, tmp_path / "dora", 1, use_dora=True),
        "another tokenizer": retokenised,
    }
    start = ["align", "experts", "--out", tmp_path / "out", "--expert", f"a={experts['a']}"]
    for cause, folder in cases.items():
        ran = tllm(*start, "--expert", f"odd={folder}")
        assert (ran.status, "'odd'" in ran.stderr, cause in ran.stderr) == (2, True, True), cause
    assert (
        "Choose from: a, b"
        in tllm(*start, "--expert", f"b={experts['b']}", "--reward", "c=x").stderr
    )
    assert (
        "unknown name 'c'"
        in tllm("generate", "--model", bundle, "--preference", "c=1", "Hi").stderr
    )
    assert "is a bundle" in tllm("inspect", bundle).stderr


def test_a_version_1_bundle_still_opens():
    expected = json.loads((SAMPLE.parent / "experts.json").read_text())
    found = logits(mixer_of(SAMPLE), (0.6, 0.4), "hoe")[0, -1, :4]
    assert found.tolist() == pytest.approx(expected, abs=1e-4)
