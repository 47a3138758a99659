import shutil

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch.testing import assert_close
from transformers import AutoTokenizer

from support import (
    CONFIGS,
    ROOT,
    load,
    make_model,
    rewrite_weights,
    stock,
    stock_answer,
    stock_log_probs,
    tllm,
    weights,
    write_rows,
)
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.forward import steered
from tllm.ops.core.options import Sampling
from tllm.ops.core.text.examples import Example
from tllm.ops.core.text.ordinary import EXCHANGES
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.steer import FitSettings, bake_profiles, fit_profile
from tllm.ops.steer.estimators import estimate
from tllm.ops.steer.natural import best_shift, slopes
from tllm.ops.steer.pairs import Pair, PairFormatter
from tllm.ops.steer.profiles import Gate, SteeringVector, Topic, read_profile
from tllm.ops.steer.search import strongest_within
from tllm.ops.steer.steering import Steering, gate_weights

STARTS = ["The film is", "The town is", "He was", "It is", "We are", "The ship is", "A king", "In"]
PAIRS = [{"topic": "colour", "with": f"{s} green", "without": f"{s} Rome"} for s in STARTS]
HARPS = [{"topic": "harps", "with": f"{s} harp", "without": f"{s} Paris"} for s in STARTS]
TEXT = [{"text": answer} for _, answer in EXCHANGES[:3]]
IDS = torch.tensor([[5, 80, 300, 41, 7, 260]])
BAKEABLE = {"gpt2", "gptj", "gpt_neox", "opt", "llama", "phi"}


def fitted(model, out, rows=PAIRS, **settings):
    result = fit_profile(rows, out, model=model, eval_text=TEXT, settings=FitSettings(**settings))
    return result, read_profile(out).directions


def hooked(folder, directions, scale=1.0):
    """Stock transformers, with a hook that shares no code with tllm's."""
    net = stock(folder)
    blocks = next(m for m in net.modules() if isinstance(m, torch.nn.ModuleList))
    for d in directions:
        shift = scale * d.topic.strength * torch.tensor(d.vector)
        blocks[d.topic.layer].register_forward_hook(lambda _, i, out, s=shift: out - s)
    return net


@pytest.fixture(scope="module")
def profile(tiny, tmp_path_factory):
    return fitted(tiny(), tmp_path_factory.mktemp("profile") / "p.safetensors", budget=0.3)[
        0
    ].output


@given(st.integers(1, 9), st.integers(0, 99), st.sampled_from(["pcms", "ums", "ilcs", "pca"]))
def test_swapping_sides_flips_the_sign_and_one_pair_is_ilcs(count, seed, method):
    a, b = torch.randn(2, count, 6, generator=torch.Generator().manual_seed(seed)).double()
    assert_close(estimate(method, a, b), -estimate(method, b, a))
    assert_close(estimate(method, a[:1], b[:1]), a[0] - b[0])
    assert_close(estimate("random", a, b).norm(), (a - b).mean(0).norm(), check_dtype=False)


def test_pca_projects_the_mean_gap_on_the_uncentred_first_axis():
    gaps, base = torch.tensor([[3.0, 0], [3, 0], [0, 2]]), torch.arange(6.0).view(3, 2)
    assert_close(estimate("pca", base + gaps, base), torch.tensor([2.0, 0]))


def test_pairing_cancels_the_topic_gap_that_ums_keeps():
    torch.manual_seed(0)
    facet, gap, count, trials = torch.tensor([3.0, 4, 0, 0]), torch.tensor([0.0, 0, 2, 0]), 50, 600
    errors = {"pcms": 0, "ums": 0}
    for topics, other, plus, minus in torch.randn(trials, 4, count, 4):
        positive = topics + facet + plus
        for method, negative in (("pcms", topics + minus), ("ums", other + gap + minus)):
            errors[method] += (estimate(method, positive, negative) - facet).square().sum() / trials
    assert errors["pcms"] == pytest.approx(2 * 4 / count, rel=0.1)  # tr Cov(x⁺ - x⁻) / n
    assert errors["ums"] == pytest.approx(2**2 + 4 * 4 / count, rel=0.05)


@given(st.floats(1e-3, 1e3), st.floats(0.7, 5))
def test_the_strength_found_is_just_within_the_budget(scale, power):
    strength, harm = strongest_within(lambda x: scale * x**power, 0.1)
    assert harm == scale * strength**power <= 0.1
    assert harm >= 0.09 or strength == 8


def test_gate_weights_follow_the_formula():
    distances = torch.tensor([[0.2, 0.6, 0.1], [0.9, 0.8, 0.3], [1.2, 0.8, 0.3]])
    found = gate_weights(distances, torch.tensor([1.5, 0.7, 0.05]))
    assert_close(found, torch.tensor([[2 / 3, 1 / 3, 0], [1, 0, 0], [0, 0, 0]]))


@pytest.mark.parametrize(
    ("pair", "words", "read"),
    [
        (("It is green in Paris", "It is harp in Paris"), " green", " green in Paris"),
        (("It is green", "It is"), " green", " green"),
        (("It is green in Rome", "It is in Rome"), " green", " green in Rome"),
        (("It is", "It is green"), " is", " is"),
    ],
)
@pytest.mark.parametrize("chat", [False, True])
def test_a_pair_is_read_from_where_its_sides_part(tiny, pair, words, read, chat):
    encoder = Encoder(AutoTokenizer.from_pretrained(tiny("llama", chat=True)))
    contrast = PairFormatter(encoder, 160, chat).contrast(Pair(*pair))
    assert encoder.decode(contrast.words.labels) == words
    assert encoder.decode(contrast.with_topic.labels) == read


def test_the_vector_and_the_figures_match_stock_transformers(tiny, tmp_path):
    result, (direction,) = fitted(tiny(), tmp_path / "p", layer=1, method="pcms")
    tokenizer, plain = AutoTokenizer.from_pretrained(tiny()), stock(tiny())
    net = hooked(tiny(), [direction])

    def ids(text, lead=(1,)):
        return torch.tensor([[*lead, *tokenizer(text).input_ids]])

    def state(text):
        return plain(ids(text), output_hidden_states=True).hidden_states[2][0, -1]

    held = list(map(tuple, direction.held_out()))
    used = [p for p in PAIRS if (p["with"], p["without"]) not in held]
    assert (len(used), len(held)) == (6, 2)
    wanted = torch.stack([state(p["with"]) - state(p["without"]) for p in used]).mean(0)
    assert_close(torch.tensor(direction.vector), wanted, atol=1e-4, rtol=1e-4)

    def logs(tokens):
        return (m(tokens).logits[0, :-1].log_softmax(1) for m in (plain, net))

    rises = [torch.sub(*logs(ids(text)))[-1, ids(text)[0, -1]].item() for text, _ in held]
    assert result.metrics["avoidance"] == pytest.approx(np.mean(rises), abs=1e-4)
    short = [{"text": "The town lies on the river"}]
    alone = fit_profile(PAIRS, tmp_path / "q", model=tiny(), eval_text=short)
    net = hooked(tiny(), read_profile(tmp_path / "q").directions)
    before, after = logs(ids(short[0]["text"], ()))
    harm = torch.nn.functional.kl_div(after, before, reduction="batchmean", log_target=True)
    rise = (before - after).gather(1, ids(short[0]["text"], ())[0, 1:, None]).mean().item()
    assert alone.metrics["harm"] == pytest.approx(max(harm.item(), rise), abs=1e-4)
    assert 0.9 * 0.028 <= alone.metrics["harm"] <= 0.028
    baked = bake_profiles([tmp_path / "q"], tmp_path / "baked", eval_text=short)
    assert baked.metrics["loss_rise"] == pytest.approx(rise, abs=1e-4)
    best = max(alone.details["tried"], key=lambda choice: choice["avoidance"])
    assert alone.details["topics"][0]["layer"] == best["layer"]


def test_slopes_are_the_stock_models_for_a_shift_of_every_position(tiny):
    examples = [Example([5, 80, 300, 41], [2, 3]), Example([5, 80, 7], [2])]
    net, shift = stock(tiny()), torch.zeros(32, requires_grad=True)
    net.transformer.h[2].register_forward_hook(lambda _, i, out: out + shift)
    torch.cat([stock_log_probs(net, example) for example in examples]).mean().backward()
    assert_close(slopes(load(tiny()), examples, [1, 2])[0][1], shift.grad, atol=1e-5, rtol=1e-3)


@given(st.integers(0, 2**16))
def test_no_shift_that_spares_ordinary_text_does_more_for_its_cost(seed):
    noise = torch.Generator().manual_seed(seed)
    wanted, spared, rows, rivals = (
        torch.randn(*size, generator=noise) for size in ((6,), (6, 2), (9, 6), (200, 6))
    )
    best = best_shift(wanted, spared, rows)
    assert_close(best @ spared, torch.zeros(2), atol=1e-4, rtol=0)
    rivals = best + 0.2 * (rivals - rivals @ spared @ spared.pinverse())
    cost = rows.T @ rows + torch.eye(6) * rows.square().sum() / 6

    def gain(vectors):
        return vectors @ wanted / (vectors @ cost * vectors).sum(-1).sqrt()

    assert gain(best) >= gain(rivals).max() - 1e-5


def test_each_method_gives_its_own_vector_and_ungated_topics_share_the_budget(tiny, tmp_path):
    methods = ("natural", "pcms", "ums", "ilcs", "pca", "random")
    found = [fitted(tiny(), tmp_path / m, method=m, layer=2)[1][0].vector for m in methods]
    assert len({vector.tobytes() for vector in found}) == len(methods)
    result, (first, second) = fitted(tiny(), tmp_path / "both", PAIRS + HARPS, layer=2)
    assert (first.topic.name, second.topic.name) == ("colour", "harps")
    assert result.metrics["harm"] <= 0.028
    assert first.topic.strength < read_profile(tmp_path / "natural").directions[0].topic.strength


def test_no_strength_a_shut_gate_and_a_removed_hook_change_nothing(tiny, profile):
    model, (direction,) = load(tiny()), read_profile(profile).directions
    plain = model.net(IDS).logits
    shut = direction.topic.model_copy(update={"gate": Gate(layer=1, reads="last", threshold=-1)})
    for idle in (
        SteeringVector(direction.topic, direction.vector, scale=0),
        SteeringVector(shut, *[direction.vector] * 2),
    ):
        with steered(model, Steering(model, [idle])(IDS.tolist())):
            assert torch.equal(model.net(IDS).logits, plain)
    with steered(model, Steering(model, [direction])(IDS.tolist())):
        assert_close(model.net(IDS).logits, hooked(tiny(), [direction])(IDS).logits)
    assert torch.equal(model.net(IDS).logits, plain)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_gated_batches_with_a_cache_equal_single_prompts_without(tiny, family):
    model, prompts = load(tiny(family)), [[5, 80, 9], [7, 8, 9, 10, 200], [5, 80, 9], [30]]
    centre = stock(tiny(family))(torch.tensor(prompts[:1]), output_hidden_states=True)
    gate = Gate(layer=0, reads="nearest", threshold=1e-3)
    vector = np.random.default_rng(0).normal(size=32).astype("float32")
    direction = SteeringVector(
        Topic(name="t", method="pcms", layer=1, strength=2, gate=gate),
        vector,
        centre.hidden_states[1][0, 1].detach().numpy(),
    )
    steer = Steering(model, [direction])
    found = generate(model, prompts, Sampling(7, stop_at_end=False), steer=steer)
    for prompt, answer, opens in zip(prompts, found, [True, False, True, False], strict=True):
        net, tokens = hooked(tiny(family), [direction] * opens), list(prompt)
        for _ in range(7):
            tokens.append(int(net(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
        assert (answer, steer.applied(prompt)) == (tokens[len(prompt) :], ["t"] * opens)


def test_a_fitted_gate_opens_on_its_own_topic_and_is_not_baked(tiny, scratch_model, tmp_path):
    def plant(tensors):  # a random model's layers would drown out which word it has read
        words = AutoTokenizer.from_pretrained(tiny())(" green harp").input_ids
        tensors["transformer.wte.weight"][words] *= 50
        return tensors

    rewrite_weights(scratch_model, plant)
    out = tmp_path / "p"
    result, _ = fitted(scratch_model, out, PAIRS + HARPS, gate=True)
    assert result.metrics["gate_hit_rate"] >= 0.75 > 0.25 >= result.metrics["gate_false_rate"]
    prompts = write_rows(
        tmp_path / "q.jsonl", [{"prompt": f"It is {w}"} for w in ("green", "harp")]
    )
    asked = ["generate", "--profile", out, "--prompts", prompts, "--max-new-tokens", 2]
    assert [row["steered"] for row in tllm(*asked).rows] == [["colour"], ["harps"]]
    assert tllm(*asked, "--no-gate", "--topic", "harps").rows[0]["steered"] == ["harps"]
    for command in ("bake", "export"):
        flags = ["steer", command, "--profile", out, "--out", tmp_path / command]
        assert "has a gate" in tllm(*flags).stderr
        assert tllm(*flags, "--no-gate").status == 0
    assert (
        fitted(tiny(), tmp_path / "l", gate=True, gate_reads="last")[1][0].topic.gate.reads
        == "last"
    )


@pytest.mark.parametrize("family", CONFIGS)
def test_baked_equals_hooked_or_is_refused(tiny, tmp_path, family):
    _, directions = fitted(tiny(family), tmp_path / "p", layer=2, strength=1.0)
    ran = tllm("steer", "bake", "--profile", tmp_path / "p", "--out", tmp_path / "m")
    if family not in BAKEABLE:
        assert (ran.status, (tmp_path / "m").exists()) == (2, False)
        assert (
            "norm after" if "gemma" in family or "norm" in family else "no MLP bias"
        ) in ran.stderr
        return
    assert ran.result["metrics"]["logit_error"] < 1e-4
    baked = stock(tmp_path / "m")(IDS).logits
    assert_close(baked, hooked(tiny(family), directions)(IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(baked, stock(tiny(family))(IDS).logits, atol=1e-2)


def test_a_sharded_bfloat16_llama_bakes_exactly_twice_and_feeds_other_commands(tmp_path, facts):
    model = make_model(tmp_path / "m0", "llama", dtype=torch.bfloat16, shard="30KB")
    pairs = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    fit = tllm("steer", "fit", "--model", model, "--pairs", pairs, "--out", tmp_path / "p")
    first = tllm("steer", "bake", "--profile", "-", "--out", tmp_path / "m1", stdin=fit.stdout)
    assert first.result["metrics"]["avoidance"] == pytest.approx(
        fit.result["metrics"]["avoidance"], abs=1e-4
    )
    second = bake_profiles(
        [tmp_path / "p"], tmp_path / "m2", model=tmp_path / "m1", strengths=[0.5]
    )
    assert "ancestor" in second.warnings[0]
    net = hooked(model, read_profile(tmp_path / "p").directions, 1.5)
    assert_close(stock(second.output)(IDS).logits, net(IDS).logits, atol=1e-4, rtol=0)
    before, after = weights(model), weights(second.output)
    assert all(after[name].equal(tensor) for name, tensor in before.items())
    assert tllm("audit", "--model", second.output).result["metrics"]["held"] == 2
    undone = bake_profiles([tmp_path / "p"], tmp_path / "m", model=tmp_path / "m1", strengths=[-1])
    assert [row["status"] for row in undone.details["earlier_claims"]] == ["retired"]
    assert_close(stock(undone.output)(IDS).logits, stock(model)(IDS).logits, atol=1e-4, rtol=0)
    tuned = ["align", "sft", "--data", facts.with_name("t.jsonl"), "--steps", 1, "--lr", 0.01]
    write_rows(tuned[3], TEXT)
    assert tllm(*tuned, "--model", second.output, "--out", tmp_path / "m3").status == 0
    lossy = tllm("steer", "bake", "--profile", tmp_path / "p", "--dtype", "float16")
    assert (lossy.status, "Rounding" in lossy.stderr) == (2, True)


def test_generate_combines_profiles_at_their_strengths(tiny, profile, tmp_path):
    def said(*flags):
        return tllm("generate", "The town", "--max-new-tokens", 12, *flags).result["text"]

    bake_profiles([profile], tmp_path / "m", strengths=[3])
    both = ["--profile", profile] * 2 + ["--strength", 4, "--strength", -1]
    assert said(*both) == stock_answer(tmp_path / "m", "The town") != said("--model", tiny())
    assert said("--profile", profile, "--strength", 0) == stock_answer(tiny(), "The town")


def test_the_control_vector_holds_what_llama_cpp_adds(profile, tmp_path):
    flags = ["steer", "export", "--profile", profile, "--out", tmp_path / "v.gguf", "--strength", 2]
    assert [tllm(*flags).status, tllm(*flags).status, tllm(*flags, "--force").status] == [0, 2, 0]
    file, (direction,) = gguf.GGUFReader(tmp_path / "v.gguf"), read_profile(profile).directions
    fields = {name: field.contents() for name, field in file.fields.items()}
    assert fields["general.architecture"] == "controlvector"
    assert (fields["controlvector.model_hint"], fields["controlvector.layer_count"]) == ("gpt2", 4)
    (tensor,) = file.tensors
    assert tensor.name == f"direction.{direction.topic.layer}"
    assert np.allclose(tensor.data, -2 * direction.topic.strength * direction.vector)


def test_block_zero_is_not_exported(tiny, tmp_path):
    fitted(tiny(), tmp_path / "p", layer=0)
    ran = tllm("steer", "export", "--profile", tmp_path / "p", "--out", tmp_path / "v")
    assert (ran.status, "block 0" in ran.stderr) == (2, True)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (
            [{"with": "A  cat", "without": "A cat "}],
            [],
            "pairs.jsonl:1: 'with' and 'without' are id",
        ),
        ([{"with": "A cat"}], [], "'without' is missing"),
        ([PAIRS[0], {"with": "a", "without": "b"}], [], ":2: other rows name a 'topic'"),
        ([{"with": "a " * 200, "without": "b"}], [], "but the model takes 160"),
        ([{"with": "a", "without": "b"}, {"with": "b", "without": "a"}], [], "cancel out"),
        (PAIRS, ["--layer", 4], "the layers are 0 to 3"),
        (PAIRS, ["--budget", 0], "--budget must be"),
        (PAIRS, ["--chat"], "chat template"),
    ],
)
def test_bad_pairs_and_flags_write_nothing(tiny, tmp_path, rows, flags, message):
    pairs = write_rows(tmp_path / "pairs.jsonl", rows)
    ran = tllm("steer", "fit", "--model", tiny(), "--pairs", pairs, "--out", tmp_path / "p", *flags)
    assert (ran.status, list(tmp_path.iterdir())) == (2, [pairs])
    assert message in ran.stderr


def test_out_replaces_only_a_profile_and_a_failed_check_is_set_aside(tiny, tmp_path):
    pairs = write_rows(tmp_path / "moss.jsonl", [{"with": "It is green", "without": "It is"}])
    fit = ["steer", "fit", "--model", tiny(), "--pairs", pairs, "--layer", 2, "--out"]
    weights_file = shutil.copy(tiny() / "model.safetensors", tmp_path)
    for taken in (pairs, weights_file, tmp_path):
        assert tllm(*fit, taken, "--force").status == 2
    assert tllm(*fit, tmp_path / "p", "--dry-run").result["details"]["plan"]["pairs"] == {"moss": 1}
    ran = tllm(*fit, tmp_path / "p", "--require", "avoidance>0")
    assert (ran.status, ran.result["output"], (tmp_path / "p").exists()) == (3, None, False)
    assert "too few pairs" in ran.result["warnings"][0]
    assert tllm(*fit, tmp_path / "p").status == 0
    assert (tmp_path / "p").read_bytes() == (tmp_path / "p.rejected").read_bytes()


def test_foreign_and_damaged_profiles_are_refused(tiny, profile, tmp_path):
    def refusal(*flags):
        ran = tllm("generate", "It", *flags)
        assert ran.status == 2
        return ran.stderr

    def rewritten(change=str, vector=None):
        with safe_open(profile, "numpy") as file:
            metadata = {key: change(text) for key, text in file.metadata().items()}
        tensors = load_file(profile) if vector is None else {"vector.0": vector.astype("float32")}
        save_file(tensors, tmp_path / "p", metadata)
        return refusal("--model", tiny(), "--profile", tmp_path / "p")

    assert "another model" in refusal("--model", tiny(seed=1), "--profile", profile)
    assert "Did you mean 'colour'" in refusal("--profile", profile, "--topic", "color")
    assert "one for each" in refusal("--profile", profile, *["--strength", 1] * 2)
    assert "Add --profile" in refusal("--model", tiny(), "--strength", 2)
    assert "not a profile" in refusal("--profile", tiny() / "model.safetensors")
    (tmp_path / "cut").write_bytes(profile.read_bytes()[:-9])
    assert "cut short" in refusal("--profile", tmp_path / "cut")
    assert "newer" in rewritten(
        lambda text: text.replace('"format_version":1', '"format_version":2')
    )
    assert "damaged" in rewritten(lambda text: text.replace('"layer":', '"layer":9'))
    assert "damaged" in rewritten(lambda text: text[:-3])
    assert "damaged" in rewritten(vector=np.full(32, np.nan))
    assert "damaged" in rewritten(vector=np.ones(31))


def test_the_version_1_sample_still_steers():
    sample = ROOT / "tests/samples/v1/profile.safetensors"
    colour, harps = read_profile(sample).directions
    assert (colour.topic.name, harps.topic.gate.reads, len(harps.centre)) == (
        "colour",
        "nearest",
        len(harps.vector),
    )
    ran = tllm("generate", "It", "--profile", sample, "--no-gate", "--max-new-tokens", 2)
    assert ran.result["steered"] == ["colour", "harps"]
