"""Empty blocks leave a model's logits and bytes as they were, or are refused."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_trials import save_tiny, stock_logits, whole_stock
from peft import LoraConfig, get_peft_model

from support import make_model, rewrite_weights, stock, weights
from tllm.ops.core.checkpoints.depth import restacked
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.insertion import Insertion
from tllm.ops.core.models.saving import save_patch
from tllm.ops.core.options import RunOptions

TOKENS = list(range(5, 45))  # longer than any window


def grow(source, folder, after=(1, 3, 1)):
    insertion = Insertion(open_checkpoint(source), after)
    insertion.load(folder, RunOptions())
    return insertion


def logits(folder):
    return stock_logits(whole_stock(folder), TOKENS)


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt_neo", "gemma2", "mixtral", "lfm2"])
def test_stock_logits_are_the_same_to_the_bit(tmp_path, kind):
    source = save_tiny(tmp_path / "source", kind)
    grow(source, tmp_path / "grown")
    assert torch.equal(logits(tmp_path / "grown"), logits(source))


def test_names_bytes_and_config_are_kept_and_stored_masks_are_dropped(tmp_path):
    def as_released(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        return tensors | {f"h.{n}.attn.bias": torch.ones(1, 1, 8, 8).tril() for n in range(4)}

    source = make_model(tmp_path / "source", dtype=torch.bfloat16)
    rewrite_weights(source, as_released)
    insertion = grow(source, tmp_path / "grown")
    assert (insertion.kept, insertion.added) == ([0, 1, 4, 5], [2, 6, 3])
    old, new = weights(source), weights(tmp_path / "grown")
    for name, value in old.items():
        if name.endswith(".attn.bias"):
            continue
        found = new.pop(name.replace("h.3.", "h.5.").replace("h.2.", "h.4."))
        assert found.dtype == value.dtype
        assert found.equal(value)
    assert len(new) == 3 * 12
    for name, value in new.items():
        assert (value == name.endswith(("1.weight", "2.weight"))).all()
    assert insertion.parameters == 3 * (4 * 32 * 33 + 2 * 32 * 96 + 96 + 5 * 32)
    before, after = (
        json.loads((f / "config.json").read_text()) for f in (source, tmp_path / "grown")
    )
    assert after == before | {"n_layer": 7}


def test_a_norm_that_adds_one_to_its_weight_gets_zero(tiny, tmp_path):
    grow(tiny("gemma2"), tmp_path, [0])
    state = torch.tensor([1.0, -1.0] * 16)
    torch.testing.assert_close(stock(tmp_path).model.layers[1].input_layernorm(state), state)


def test_shards_a_patch_and_an_adapter_are_merged(tmp_path):
    base = make_model(tmp_path / "base", "llama", shard="20KB")
    name, net = "model.layers.2.mlp.down_proj.weight", whole_stock(base)
    (tmp_path / "patch").mkdir()
    save_patch(open_checkpoint(base), {name: 2 * net.get_parameter(name)}, tmp_path / "patch")
    grow(tmp_path / "patch", tmp_path / "patched")
    net.get_parameter(name).mul_(2)
    assert torch.equal(logits(tmp_path / "patched"), stock_logits(net, TOKENS))
    lora = LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    (adapted := get_peft_model(whole_stock(base), lora)).save_pretrained(tmp_path / "adapter")
    grow(tmp_path / "adapter", tmp_path / "adapted")
    expected = stock_logits(adapted, TOKENS)
    torch.testing.assert_close(logits(tmp_path / "adapted"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "depends on its number"),
        ("opt", {"do_layer_norm_before": False}, "residual stream"),
        ("jamba", {}, "depends on its number"),
        ("gemma3n_text", {}, "weights for each layer"),
    ],
)
def test_what_cannot_grow_is_refused_with_its_cause(tmp_path, kind, changes, cause):
    with pytest.raises(InputError, match=cause):
        grow(save_tiny(tmp_path / "source", kind, **changes), tmp_path / "grown")


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_taking_the_new_layers_out_of_a_config_restores_it(after):
    text = {"num_hidden_layers": 4, "layer_types": list("abab"), "full_attn_idxs": [1, 3]}
    config = {"text_config": text | {"eos_token_id": [1, 2, 3, 4]}, "vision_config": text}
    origins = sorted([*range(4), *after])
    deeper = restacked(config, 4, origins)
    assert deeper["vision_config"] == text
    assert deeper["text_config"]["eos_token_id"] == [1, 2, 3, 4]
    assert restacked(deeper, len(origins), list(map(origins.index, range(4)))) == config
