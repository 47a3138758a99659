"""--dry-run's estimate of peak memory."""

import gc

import pytest
import torch
from model_types import tiny_net

from pretend_accelerator import plugged_in
from support import make_tokenizer, tllm, weights, write_rows
from tllm.ops.core.lifecycle.memory import LIBRARIES


def estimated(*arguments):
    plan = tllm(*arguments, "--dry-run").result["details"]
    return plan["estimate"]["peak_memory_bytes"] - LIBRARIES


def test_every_expert_costs_its_weights_gradients_and_two_moments(data, tmp_path):
    found, sizes = [], []
    for experts in (4, 64):
        folder = tmp_path / str(experts)
        tiny_net("qwen3_moe", num_experts=experts).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        flags = ["--model", folder, "--data", data / "both.jsonl", "--out", tmp_path / "out"]
        found.append(estimated("align", "sft", *flags))
        sizes.append(sum(tensor.numel() for tensor in weights(folder).values()))
    assert found[1] - found[0] == pytest.approx(16 * (sizes[1] - sizes[0]), 0.05)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma4_text"])
def test_more_new_tokens_cost_their_keys_and_values(kind, tmp_path):
    (net := tiny_net(kind)).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    prompts = write_rows(tmp_path / "p.jsonl", [{"prompt": "1" * 40}] * 16)
    ask = ["generate", "--model", tmp_path / "model", "--prompts", prompts, "--max-new-tokens"]
    cache = net(torch.tensor([[5]]), use_cache=True).past_key_values
    a_token = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert 0.5 <= (estimated(*ask, 11) - estimated(*ask, 1)) / (16 * 10 * a_token) <= 2


@pytest.mark.devices
@pytest.mark.parametrize("flags", [(), ("--adapter",)])
def test_it_is_near_the_peak_that_an_accelerator_counts(tiny, data, tmp_path, flags):
    model = tiny("llama", wide=True, dtype=torch.bfloat16)
    command = ["align", "sft", "--model", model, "--data", data / "both.jsonl", "--steps", 2]
    command += ["--device", "sim", "--out", tmp_path / "out", *flags]
    gc.collect()
    with plugged_in():
        estimate = estimated(*command)
        torch.accelerator.reset_peak_memory_stats(0)
        peak = tllm(*command).result["details"]["peak_device_memory_bytes"]
    assert peak / 2 < estimate < 2 * peak
