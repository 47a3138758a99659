"""The logic of `make gpu-check`, on the pretend accelerator and a tiny shape."""

import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

import edit_timing
import gpu_check
from agreement import Outcome, differences
from edit_timing import SHAPES, Shape
from pretend_accelerator import plugged_in, products
from tllm.ops.mpc_infer.protocol import plain_kernels
from tllm.ops.mpc_infer.protocol.kernels import Kernels

pytestmark = pytest.mark.devices
TINY = Shape("Tiny", 4, 32, 48, heads=4, vocabulary=600, facts=5)


def status_of(*arguments):
    with pytest.raises(SystemExit) as ended:
        gpu_check.main(list(map(str, arguments)))
    return ended.value.code


def test_with_no_gpu_it_fails():
    assert "finds no GPU" in status_of("--device", "cpu")


def test_a_whole_run_on_a_gpu_too_small_for_the_real_shape(tmp_path, monkeypatch, capsys):
    tool = tmp_path / "nvidia-smi"
    tool.write_text('#!/bin/sh\n[ "$3" = --id=GPU-pretend-0 ] && echo 42\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(edit_timing, "SHAPES", [SHAPES[0], TINY])
    few = partial(gpu_check.check_commands, cases=["generate", "dp-tune account"])
    monkeypatch.setattr(gpu_check, "check_commands", few)
    before = products()
    with plugged_in():
        assert status_of("--scratch", tmp_path / "scratch") == 0
    said = capsys.readouterr().out
    assert said.count("ok      generate") == 3
    assert "Llama-3-8B needs 30 GiB on the GPU" in said
    assert "Edited 5 facts in Tiny's shape" in said
    assert "42% busy" in said
    assert products()[0] > before[0] + 100
    assert not any((tmp_path / "scratch").iterdir())


def test_it_fails_if_no_shape_fits(tmp_path, capsys):
    with plugged_in():
        assert "FAILED" in status_of("--scratch", tmp_path, "--only", "edit")
    assert "Llama-3.2-1B needs" in capsys.readouterr().out


def test_a_device_that_computes_wrongly_fails(tmp_path, capsys):
    def wrong(x, dim, half_to_float):
        return (2 * x.cpu()).log_softmax(dim).to(x.device)

    with plugged_in() as device, torch.library._scoped_library("aten", "IMPL") as operators:
        operators.impl("_log_softmax", wrong, "PrivateUse1")
        assert not gpu_check.check_commands(device, tmp_path, ["steer fit"])
    assert "on the CPU" in capsys.readouterr().out


def test_a_saved_change_that_is_missing_or_not_finite_differs():
    cpu = Outcome(0, "", [{"loss": 1.0}], {"weight": torch.ones(4)})
    assert not differences(cpu, cpu)
    for change in ({}, {"weight": torch.zeros(4)}, {"weight": torch.full([4], torch.nan)}):
        assert differences(cpu, replace(cpu, change=change), rounded=True)


def test_a_wrong_kernel_is_named():
    def product(left, right, path):
        return plain_kernels.ring_product(left, right, path) + (left.shape[1] == 5)

    operators = SimpleNamespace(**vars(plain_kernels) | {"ring_product": product})
    found = gpu_check.kernel_differences(Kernels(operators, torch.device("cpu")))
    assert found == ["ring_product of 5 by 37"]


def test_the_large_model_has_llamas_size_and_its_prompts_a_usual_length(tmp_path):
    assert SHAPES[0].size == 8_030_261_248
    facts, shape = edit_timing.invented_facts(1000), replace(TINY, vocabulary=128_256)
    tokenizer = AutoTokenizer.from_pretrained(
        edit_timing.write_model(shape, tmp_path, "cpu", facts)
    )
    assert len(tokenizer) == 128_256
    lengths = [len(tokenizer(fact["prompt"]).input_ids) for fact in facts]
    assert 6 < sum(lengths) / 1000 < 12
