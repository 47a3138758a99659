"""LoRA on a 16-bit or 4-bit base, against stock transformers and PEFT."""

import json
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from pretend_accelerator import plugged_in
from support import FORGET, RETAIN, examples_of, stock, stock_log_probs, tllm, weights, write_rows
from tllm.ops.core.models.devices import choose_device

ROWS = FORGET + RETAIN


@pytest.fixture
def sft(tiny, data, tmp_path):
    def run(*flags, model=None, out="out"):
        inputs = ["--model", model or tiny("llama"), "--data", data / "both.jsonl", "--lr", 0.01]
        steps = ["--steps", 2, "--batch-size", len(ROWS)]
        return tllm("align", "sft", *inputs, *steps, "--out", tmp_path / out, *flags)

    return run


def held_as(folder, base):
    if base != "nf4":
        return AutoModelForCausalLM.from_pretrained(folder, dtype=base)
    choose_device("cpu")
    qlora = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    net = AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", quantization_config=qlora, device_map="cpu"
    )
    for module in net.modules():
        module.support_avx512bf16_for_cpu = False
    return net


def loss_of(net, folder, rows=ROWS):
    examples = examples_of(folder, rows, closed=True)
    return -torch.cat([stock_log_probs(net, e).float() for e in examples]).mean().item()


def log_of(ran):
    return list(map(json.loads, Path(ran.result["details"]["log"]).read_text().splitlines()))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_trains_on_the_rounded_base_and_saves_for_the_exact_one(sft, tiny, tmp_path, family):
    source, base = tiny(family), "nf4"
    adapter = sft("--base-dtype", base, "--adapter", model=source, out="adapter")
    merged = sft("--base-dtype", base, model=source, out="merged")
    rounded, exact = loss_of(held_as(source, base), source), loss_of(stock(source), source)
    assert log_of(adapter)[0]["loss"] == pytest.approx(rounded, abs=1e-4)
    assert abs(rounded - exact) > 1e-3
    expected = PeftModel.from_pretrained(stock(source), tmp_path / "adapter").merge_and_unload()
    assert_close(stock(tmp_path / "merged").state_dict(), expected.state_dict())
    for ran in (adapter, merged):
        assert ran.result["metrics"]["loss"] == pytest.approx(loss_of(expected, source), abs=1e-4)
    served = PeftModel.from_pretrained(held_as(source, base), tmp_path / "adapter")
    assert loss_of(served, source) < rounded - 0.1


def test_a_16_bit_base_leaves_a_float32_checkpoint_unrounded(sft, tiny, tmp_path):
    source = tiny("llama")
    ran = sft("--base-dtype", "bfloat16", "--lora-targets", "q_proj")
    gap = abs(log_of(ran)[0]["loss"] - loss_of(stock(source), source))
    assert 1e-5 < gap < 0.05
    expected = loss_of(stock(tmp_path / "out"), source)
    assert ran.result["metrics"]["loss"] == pytest.approx(expected, abs=1e-5)
    old, new = weights(source), weights(tmp_path / "out")
    for name in old:
        rank = torch.linalg.matrix_rank(torch.atleast_2d(new[name] - old[name]), atol=1e-5)
        assert rank == (16 if "q_proj" in name else 0)


def test_gradients_flow_where_bitsandbytes_would_repack_for_inference(sft, monkeypatch):
    plain = log_of(sft("--base-dtype", "nf4", out="plain"))
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    found = log_of(sft("--base-dtype", "nf4"))
    assert [row["gradient_norm"] for row in found] == [row["gradient_norm"] for row in plain]


def test_rounding_the_base_is_not_taken_for_trainings_effect(tiny, data, tmp_path):
    flags = ["--model", tiny("llama"), "--steps", 1, "--lr", 1e-7, "--base-dtype", "nf4"]
    sets = ["--forget", data / "forget.jsonl", "--retain", data / "retain.jsonl"]
    sets += ["--method", "npo", "--forget-target", 1, "--out", tmp_path / "a"]
    assert "Use --base-dtype bfloat16" in tllm("unlearn", *flags, *sets).stderr
    found = tllm("unlearn", *flags[:-1], "bfloat16", *sets).result["metrics"]
    assert [found["retain_kept"], found["perplexity_ratio"]] == pytest.approx([1, 1], abs=5e-5)
    assert found["forget_probability_before"] == pytest.approx(found["forget_probability"], 5e-5)
    pairs = write_rows(tmp_path / "p.jsonl", [{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}])
    ran = tllm("align", "dpo", *flags, "--data", pairs, "--out", tmp_path / "b")
    assert ran.result["metrics"]["margin"] == pytest.approx(0, abs=2e-4)


@pytest.mark.devices
def test_a_device_that_fits_only_the_rounded_base_still_scores(sft, tiny):
    source = tiny("llama", wide=True, depth=12)
    flags = ["--base-dtype", "bfloat16", "--lora-rank", 1, "--gradient-checkpointing"]
    flags += ["--adapter", "--micro-batch-tokens", 64, "--steps", 1, "--batch-size", 2]
    expected = sft(*flags, "--device", "cpu", model=source, out="cpu").result["metrics"]["loss"]
    with plugged_in(memory=(source / "model.safetensors").stat().st_size):
        ran = sft(*flags, "--device", "sim", model=source)
    assert ran.status == 0, ran.stderr
    assert ran.result["metrics"]["loss"] == pytest.approx(expected, 0.02)


def test_bitsandbytes_gets_no_kernel_from_the_hub():
    choose_device("cpu")
    from kernels import get_kernel

    with pytest.raises(ImportError, match="no code from the hub"):
        get_kernel("kernels-community/quantization-bitsandbytes", version=1)


def test_refusals_name_the_remedy(sft, tiny, tmp_path, monkeypatch):
    held_as(tiny("llama"), "nf4").save_pretrained(tmp_path / "stored")
    assert sft("--adapter", out="adapter").status == 0
    refused = {
        "add --base-dtype nf4 --adapter": sft(model=tmp_path / "stored"),
        "again without --adapter": sft("--base-dtype", "nf4", model=tmp_path / "adapter"),
    }
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    refused["pip install '.[qlora]'"] = sft("--base-dtype", "nf4", "--dry-run")
    for remedy, ran in refused.items():
        assert (ran.status, remedy in ran.stderr) == (2, True), ran.stderr
