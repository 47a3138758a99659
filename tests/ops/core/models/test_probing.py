"""A speed-up is used only where it gives stock's answer."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_trials import check_generation, check_logits, save_tiny, stock_logits
from torch.testing import assert_close

from support import RETAIN, forked, load, stock, tllm, write_rows
from tllm.ops.core.errors import InputError
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models import probing
from tllm.ops.core.models.forward import final_states
from tllm.ops.core.models.packing import as_rows, pack
from tllm.ops.core.options import Sampling


@pytest.fixture
def altered(tiny, monkeypatch):
    """The tiny Llama with a quirk that no config shows, and a stock copy with the same."""
    monkeypatch.setattr(probing, "_FOUND", {})

    def make(quirk, dtype=torch.float32):
        plain, net = load(tiny("llama")), stock(tiny("llama")).to(dtype).requires_grad_(False)
        probing._FOUND.clear()
        quirk(net)
        return probing.examine(copy.deepcopy(net), plain.tokenizer, plain.architecture, "m"), net

    return make


def after_block(change):
    return lambda net: net.model.layers[1].register_forward_hook(lambda _, x, out: change(out))


def after_head(change):
    def hook(_, inputs, output):
        output.logits = change(output.logits)

    return lambda net: net.register_forward_hook(hook)


def test_a_plain_model_gets_every_speed_up(altered):
    model, net = altered(lambda _: None)
    check_generation(model, net)
    assert (model.traits.replays, model.traits.reader) == (True, "batched")


def test_a_little_recurrent_state_rules_out_packing_and_the_cache(altered):
    recurrent = after_block(lambda out: out + 0.003 * out.cumsum(1))
    model, net = altered(recurrent)
    check_logits(model, net)
    check_generation(model, net)
    assert (model.traits.most_packed, model.traits.reader) == (0, "uncached")
    narrow, _ = altered(recurrent, torch.bfloat16)  # whose rounding is larger than the fault
    assert narrow.traits.most_packed == 0


def test_a_16_bit_model_is_checked_without_being_changed(altered):
    model, net = altered(lambda _: None, torch.bfloat16)
    assert model.traits.replays
    assert_close(model.net.state_dict(), net.state_dict(), atol=0, rtol=0)


def test_rows_that_affect_each_other_run_alone(altered, tmp_path, monkeypatch, tiny):
    model, net = altered(after_block(lambda out: out + out.mean(0)))
    check_logits(model, net)
    check_generation(model, net)
    monkeypatch.setattr(probing, "_FOUND", dict.fromkeys(probing._FOUND, model.traits))
    flags = ["--data", write_rows(tmp_path / "rows.jsonl", RETAIN), "--epsilon", 1]
    ran = tllm("dp-tune", "--model", tiny("llama"), *flags, "--out", tmp_path / "out")
    assert (ran.status, "mixes the records" in ran.stderr) == (2, True), ran.stderr


def test_what_follows_the_head_is_measured(altered):
    def change(logits):
        return (3 * (logits * 0.7 / 3).tanh()).index_fill(2, torch.tensor([4, 9]), -torch.inf)

    model, net = altered(after_head(change))
    check_logits(model, net)
    assert (model.traits.scale, model.traits.cap) == pytest.approx((0.7, 3))
    with pytest.raises(InputError, match="does more to its logits"):
        altered(after_head(torch.relu))


def test_a_long_row_makes_no_dense_mask(tmp_path):
    folder = save_tiny(tmp_path, "llama", depth=1, max_position_embeddings=4096)
    model, tokens = load(folder), [5 + n % 300 for n in range(2100)]
    logits = model.logits(final_states(model, tree := pack([tokens])))
    assert "visible" not in vars(tree)
    assert_close(logits, stock_logits(stock(folder), tokens), atol=1e-4, rtol=0)


def test_longrope_rescales_only_the_rows_that_are_long(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=24)
    model, net = load(tmp_path), stock(tmp_path)
    prompts = [[*range(5, 25)], [40, 41], [*range(90, 50, -1)]]  # the first grows past 24
    tree = pack(prompts)
    logits = model.logits(final_states(model, tree))
    answers = generate(model, prompts, Sampling(8, stop_at_end=False))
    for prompt, path, answer in zip(prompts, tree.paths, answers, strict=True):
        assert_close(logits[path], stock_logits(net, prompt), atol=1e-4, rtol=0)
        assert answer == [stock_logits(net, prompt + answer[:n])[-1].argmax() for n in range(8)]


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=30), min_size=1), st.integers(0, 30)
)
def test_padded_rows_give_each_node_once_after_its_own_ancestors(sequences, reach):
    tree, given_nodes = pack(sequences), []
    before = {
        n: s[: at + 1] for s, p in zip(sequences, tree.paths, strict=True) for at, n in enumerate(p)
    }
    for rows in as_rows(tree, None, reach, one_pass=False):
        count, length = rows.tokens.shape
        assert count == 1 or length <= reach
        for node, place in zip(rows.new_nodes.tolist(), rows.new_places.tolist(), strict=True):
            assert rows.tokens[place // length, : place % length + 1].tolist() == before[node]
            given_nodes.append(node)
    assert sorted(given_nodes) == list(range(len(tree.tokens)))


def test_no_kernel_is_fetched_for_a_model_that_asks(tmp_path):
    """GPT-Neo's module asks as it is imported, so this needs a process that has not done so."""
    config = save_tiny(tmp_path, "gpt_neo") / "config.json"
    asking = json.loads(config.read_text()) | {"attn_implementation": "flash_attention_2"}
    config.write_text(json.dumps(asking))
    trap = "import os, kernels; kernels.get_kernel = lambda *_, **__: os._exit(9)"
    assert forked("generate", "--model", tmp_path, "Hi", setup=trap).status == 0
