"""--dry-run's estimate of peak memory."""

import gc

import pytest
import torch
from model_types import tiny_net

from pretend_accelerator import plugged_in
from support import make_tokenizer, tllm, weights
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
