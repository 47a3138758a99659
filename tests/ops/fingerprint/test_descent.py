"""`fingerprint weights`: its null against enumeration, and copies that compute what mine does."""

import json
import math
import shutil
from itertools import combinations, permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_types import tiny_net

from gguf_support import write_gguf
from support import make_encoder, make_model, rewrite_weights, stock, tllm, weights
from tllm.ops.core.models.compression import prune_weights, round_weights
from tllm.ops.fingerprint import weights as compare
from tllm.ops.fingerprint.bases import open_weights
from tllm.ops.fingerprint.descent.layers import Layers
from tllm.ops.fingerprint.descent.start import fixed_points, fixed_points_p
from tllm.ops.fingerprint.descent.twins import Twins, balanced
from tllm.ops.fingerprint.descent.update import in_bands

SEEDS = st.integers(0, 2**16)
READERS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")


def noise(seed):
    return torch.Generator().manual_seed(seed)


def run(mine, suspect, *flags):
    return tllm("fingerprint", "weights", "--model", mine, "--suspect", suspect, *flags)


def verdict(*arguments):
    return run(*arguments).result["metrics"]["verdict"]


@given(SEEDS)
def test_however_alike_the_columns_few_orders_of_them_accuse(seed):
    ours = torch.randn(9, 5, generator=noise(seed))
    theirs = ours + (seed % 3) * torch.randn(9, 5, generator=noise(seed + 1))
    counts = [fixed_points(ours, theirs[:, order], noise(0)) for order in permutations(range(5))]
    for count in range(6):
        assert sum(c >= count for c in counts) <= 120 * fixed_points_p(count) + 1e-9
    assert counts.count(5) == 1


def test_ties_do_not_fall_in_place():
    assert fixed_points(torch.zeros(8, 64), torch.zeros(8, 64), noise(0)) < 5
    assert fixed_points_p(20) == pytest.approx(1 / math.factorial(20))


@given(SEEDS)
def test_twins_are_found_whatever_their_order_signs_and_scales(seed):
    units, rows, columns = (
        torch.randn(*s, generator=noise(seed + n)) for n, s in enumerate([(60, 24), (60, 1), (24,)])
    )
    hidden = (units * rows.sign() * rows.exp() * columns.exp())[
        torch.randperm(60, generator=noise(seed))
    ]
    twins = Twins(ours := balanced(units), 12)
    twins.offer(balanced(hidden), 3)
    torch.testing.assert_close(twins.units, ours, atol=0.01, rtol=0)


def test_bands_go_from_the_weakest_direction_up():
    left, right = (torch.linalg.qr(torch.randn(n, 3, generator=noise(n))).Q for n in (9, 7))
    values = torch.tensor([10.0, 3, 2])  # weaker directions hold 0.115, 0.035 and 0 of the energy
    found = in_bands(left * values @ right.T).unbind(2)
    for band, at in zip(found, (2, 1, 0), strict=True):
        expected = values[at] * left[:, at].outer(right[:, at])
        torch.testing.assert_close(band, expected, atol=1e-4, rtol=0)


def shuffle_units(net):
    for layer in net.model.layers:
        mlp, order = layer.mlp, torch.randperm(96)
        scale = torch.randn(96).exp() * torch.randn(96).sign()
        mlp.gate_proj.weight.data = mlp.gate_proj.weight[order]
        mlp.up_proj.weight.data = (scale[:, None] * mlp.up_proj.weight)[order]
        mlp.down_proj.weight.data = (mlp.down_proj.weight / scale)[:, order]


def rescale_gains(net):
    for layer in net.model.layers:
        scale = (torch.randn(32) / 2).exp()
        layer.post_attention_layernorm.weight.data *= scale
        layer.mlp.gate_proj.weight.data /= scale
        layer.mlp.up_proj.weight.data /= scale


def turn(net, basis):
    for name, module in net.named_modules():
        if name.endswith((*READERS, "embed_tokens")):
            module.weight.data = module.weight @ basis
        elif name.endswith(("o_proj", "down_proj")):
            module.weight.data = basis.T @ module.weight


def shuffle_stream(net):
    turn(net, torch.eye(32)[torch.randperm(32)] * torch.randn(32).sign())


def rotate_stream(net):
    turn(net, torch.linalg.qr(torch.randn(32, 32)).Q)


def compress(net):
    prune_weights(net.model.layers, 0.3)
    round_weights(net.model.layers, 4, 64)


def drop_a_layer(net):
    del net.model.layers[1]
    net.config.num_hidden_layers -= 1


@torch.no_grad()
def changed(folder, place, *changes):
    net = stock(folder)
    torch.manual_seed(0)
    for change in changes:
        change(net)
    net.save_pretrained(place)
    shutil.copy(folder / "tokenizer.json", place)
    return place


@pytest.mark.parametrize(
    ("changes", "disguise"),
    [
        ((shuffle_units, rescale_gains), "none"),
        ((shuffle_stream, shuffle_units, rescale_gains), "shuffled"),
        ((rotate_stream, shuffle_units), "rotated"),
    ],
)
def test_a_copy_that_computes_the_same_is_found_even_compressed(tiny, tmp_path, changes, disguise):
    mine, tokens = tiny("llama"), torch.arange(20)[None]
    copy = changed(mine, tmp_path / "copy", *changes)
    torch.testing.assert_close(
        stock(copy)(tokens).logits, stock(mine)(tokens).logits, atol=1e-3, rtol=0
    )
    ran = run(mine, changed(mine, copy, compress, *changes))
    assert (ran.status, ran.result["details"]["stream_disguise"]) == (0, disguise)
    assert ran.result["metrics"]["p_value"] < 1e-6
    assert verdict(tiny("llama", seed=1), copy) == "not detected"


def test_dropped_layers_other_names_and_another_vocabulary_hide_nothing(tiny, tmp_path):
    copy, order = (
        changed(tiny("llama"), tmp_path / "c", drop_a_layer, shuffle_stream),
        torch.randperm(408),
    )

    def rename(tensors):
        tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][order.argsort()]
        del tensors["lm_head.weight"]
        return {
            n.replace("model.layers", "body").replace("_proj", "x"): t for n, t in tensors.items()
        }

    rewrite_weights(copy, rename)
    words = json.loads((copy / "tokenizer.json").read_text())
    words["model"]["vocab"] = {word: int(order[n]) for word, n in words["model"]["vocab"].items()}
    (copy / "tokenizer.json").write_text(json.dumps(words | {"added_tokens": []}))
    (copy / "config.json").write_text('{"model_type": "novel"}')
    layers = run(tiny("llama"), copy).result["details"]["layers"]
    assert [layer["suspect_layer"] for layer in layers] == [0, None, 1, 2]


def test_independent_models_of_any_shape_get_a_verdict(tiny, tmp_path):
    tiny_net("qwen3_moe", 2, seed=7, moe_intermediate_size=48).save_pretrained(tmp_path / "experts")
    models = [tiny("gpt2", seed=1), tiny("llama", seed=2), tiny("llama", seed=3, wide=True)]
    models += [tmp_path / "experts", make_encoder(tmp_path / "bert", "bert")]
    models += [tiny("opt-post-norm", seed=5)]
    for first, second in combinations(models, 2):
        assert compare(first, second).metrics["verdict"] == "not detected"
    assert all(compare(model, model).metrics["verdict"] == "detected" for model in models)


def test_weights_with_no_layers_or_no_numbers_get_a_reason(scratch_model, tiny):
    rewrite_weights(scratch_model, lambda tensors: {n: t * 0 for n, t in tensors.items()})
    assert verdict(scratch_model, scratch_model) == "not detected"
    rewrite_weights(scratch_model, lambda tensors: {n: t / 0 for n, t in tensors.items()})
    ran = run(tiny(), scratch_model)
    assert (ran.status, "NaN" in ran.stderr) == (2, True)
    rewrite_weights(scratch_model, lambda _: {"weight": torch.ones(40, 40)})
    ran = run(tiny(), scratch_model)
    assert (ran.status, ran.result["metrics"]["verdict"]) == (3, "inconclusive")
    assert "no numbered layers" in ran.result["details"]["reason"]


def test_a_faint_trace_accuses_nobody(tiny, tmp_path):
    ours = weights(mine := tiny("llama", wide=True))
    other = shutil.copytree(tiny("llama", wide=True, seed=1), tmp_path / "m")
    rewrite_weights(other, lambda tensors: {n: t + 0.5 * ours[n] for n, t in tensors.items()})
    found = run(mine, other).result
    assert (found["metrics"]["verdict"], found["metrics"]["p_value"]) == ("inconclusive", None)
    assert found["details"]["shared_start_p_value"] < 1e-6


def test_a_quantised_gguf_file_is_a_copy(tiny, tmp_path):
    write_gguf(tiny("llama"), tmp_path / "m.gguf", "Q4_0")
    assert verdict(tiny("llama"), tmp_path / "m.gguf") == "detected"
    assert verdict(tiny("llama", seed=1), tmp_path / "m.gguf") == "not detected"


def tune(model, rows, out, *flags):
    settings = ["--steps", 12, "--lr", 3e-3, "--batch-size", 2, "--no-keep-claims"]
    ran = tllm("align", "sft", "--model", model, "--data", rows, "--out", out, *settings, *flags)
    assert ran.status == 0, ran.stderr
    return out


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_adapter_is_read_as_peft_merges_it(tiny, data, tmp_path, family):
    from peft import PeftModel

    adapter = tune(tiny(family), data / "forget.jsonl", tmp_path / "a", "--adapter")
    PeftModel.from_pretrained(stock(tiny(family)), adapter).merge_and_unload().save_pretrained(
        tmp_path / "m"
    )
    ours, merged = (Layers(open_weights(place), "") for place in (adapter, tmp_path / "m"))
    for key in ours.matrices[1]:
        torch.testing.assert_close(next(ours.units(key)), next(merged.units(key)))
    assert [verdict(adapter, suspect) for suspect in (tmp_path / "m", tiny(family))] == [
        "detected",
        "not detected",
    ]


@pytest.fixture(scope="module")
def kin(tmp_path_factory, data):
    root = tmp_path_factory.mktemp("kin")
    make_model(root / "base", "llama", seed=11)
    tune(root / "base", data / "forget.jsonl", root / "mine")
    tune(root / "base", data / "retain.jsonl", root / "sibling")
    tune(root / "mine", data / "holdout.jsonl", root / "child", "--steps", 4)
    return root


def test_the_lineage_tells_a_descendant_from_a_sibling(kin, tmp_path):
    hidden = changed(
        kin / "child", tmp_path / "hidden", shuffle_stream, shuffle_units, rescale_gains
    )
    for suspect, status, share in (
        (kin / "child", 0, 1),
        (hidden, 0, 1),
        (kin / "sibling", 3, 0),
        (kin / "base", 3, 0),
    ):
        ran = run(kin / "mine", suspect)
        assert (ran.status, ran.result["details"]["base"]) == (status, str(kin / "base"))
        assert ran.result["metrics"]["verdict"] == ("not detected" if status else "detected")
        assert ran.result["metrics"]["changes_carried"] == pytest.approx(share, abs=0.15)
    assert verdict(kin / "mine", kin / "sibling", "--from-scratch") == "detected"


def test_a_merge_carries_its_share_and_gets_no_verdict(kin, tmp_path):
    merged, base = shutil.copytree(kin / "mine", tmp_path / "m"), weights(kin / "base")
    rewrite_weights(merged, lambda tensors: {n: base[n].lerp(t, 0.6) for n, t in tensors.items()})
    found = run(kin / "mine", merged).result["metrics"]
    assert (found["verdict"], found["changes_carried"]) == (
        "inconclusive",
        pytest.approx(0.6, abs=0.02),
    )


@pytest.mark.parametrize("rate", [3e-3, 4e-3, 6e-3])
def test_another_tune_on_my_own_data_is_not_accused(kin, data, tmp_path, rate):
    again = tune(kin / "base", data / "forget.jsonl", tmp_path / "m", "--seed", 1, "--lr", rate)
    assert verdict(kin / "mine", again) != "detected"


@pytest.mark.parametrize("size", [5e-5, 2e-4, 2e-3])
def test_rounding_the_base_as_i_did_is_no_change_of_mine(kin, tmp_path, size):
    def tuned_and_rounded(seed):
        def change(net):
            net.model.layers[0].mlp.up_proj.weight.add_(
                size * torch.randn(96, 32, generator=noise(seed))
            )
            net.bfloat16()

        return changed(kin / "base", tmp_path / str(seed), change)

    mine, sibling = map(tuned_and_rounded, (1, 2))
    assert run(mine, sibling, "--base", kin / "base").result["metrics"]["changes_carried"] < 0.25
    assert verdict(mine, mine, "--base", kin / "base") == "detected"


def test_compressing_as_i_did_is_no_change_of_mine(kin, tmp_path):
    for name in ("mine", "sibling"):
        changed(kin / name, tmp_path / name, compress)
        write_gguf(kin / name, tmp_path / f"{name}.gguf", "Q8_0")
    for suffix in ("", ".gguf"):
        ran = run(tmp_path / f"mine{suffix}", tmp_path / f"sibling{suffix}", "--base", kin / "base")
        assert (ran.status, "as it was before" in ran.stderr) == (3, True)


def test_a_base_that_is_known_but_not_at_hand_gives_no_verdict(kin, tiny, tmp_path, elsewhere):
    elsewhere()
    mine = shutil.copytree(kin / "mine", tmp_path / "mine")
    for note in ("tllm.json", "README.md"):
        ran = run(mine, kin / "sibling")
        assert (ran.status, ran.result["metrics"]["verdict"]) == (3, "inconclusive")
        assert ran.result["metrics"]["p_value"] is None
        assert verdict(mine, kin / "sibling", "--base", kin / "base") == "not detected"
        (mine / "README.md").write_text("---\nbase_model:\n- ../moved\n---\n")
        (mine / note).unlink()
    ran = run(mine, kin / "child", "--base", tiny("llama"))
    assert (ran.status, "does not come from" in ran.stderr) == (2, True)


def test_the_plot_is_drawn_whatever_the_verdict(kin, tiny, tmp_path):
    for suspect in (kin / "child", kin / "sibling", tiny("gpt2")):
        ran = run(kin / "mine", suspect, "--plot", tmp_path / "p.png", "--force")
        assert ran.result["details"]["plot"] == str(tmp_path / "p.png")
        assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert run(kin / "mine", kin / "child", "--plot", tmp_path / "p.png").status == 2
