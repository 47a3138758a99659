"""Every command computes on the pretend accelerator, and agrees with the CPU."""

from functools import cache

import pytest
import torch

from agreement import (
    CASES,
    COARSE,
    LANGUAGE,
    ON_CPU,
    SERVICES,
    VISION,
    command_of,
    differences,
    run,
)
from every_command import RUNS, Inputs
from pretend_accelerator import plugged_in, products
from support import tllm
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.generation.readers import new_reader
from tllm.ops.core.models import probing
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import RunOptions

pytestmark = pytest.mark.devices

SPREAD = ("--device-map", "auto")
SMALLEST = [case for case in RUNS if case not in ON_CPU]
SLOW = {"unlearn: prism", "watermark embed: optimised", "watermark verify", "dp-tune: full"}


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return cache(lambda **models: Inputs(tmp_path_factory.mktemp("inputs"), **models))


@pytest.fixture(scope="session")
def agrees(inputs, tmp_path_factory):
    """Checks a case against the CPU, and says which of the two devices multiplied matrices."""
    folder = tmp_path_factory.mktemp("runs") / "run"

    @cache
    def on_cpu(case, **models):
        return run(case, inputs(**models), folder, "--device", "cpu")

    def check(case, *flags, float64=True, bfloat16=False, **models):
        wanted, before = on_cpu(case, **models), products()
        with plugged_in(float64=float64, bfloat16=bfloat16):
            found = run(case, inputs(**models), folder, "--debug", *flags)
        wrong = differences(wanted, found, rounded=bfloat16 or case in COARSE)
        assert not wrong, "\n".join(wrong)
        return [now > then for now, then in zip(products(), before, strict=True)]

    return check


# `mpc-infer` itself would only start slow processes, to which the accelerator is not attached.
@pytest.mark.parametrize("case", [c for c in CASES if c not in {*SERVICES, "mpc-infer"}])
def test_with_no_float64(agrees, case):
    assert agrees(case, float64=False) == [case not in ON_CPU, False]


@pytest.mark.parametrize("case", SMALLEST)
def test_in_mixed_precision_on_the_second_device(agrees, case):
    assert agrees(case, "--device", "sim:1", bfloat16=True) == [False, True]


# Rounding leads the bank's search to other values, so an edit test checks its replies instead.
@pytest.mark.parametrize("case", [c for c in LANGUAGE if c not in {*SLOW, "edit: grown"}])
def test_with_16_bit_weights(agrees, case):
    assert agrees(case, bfloat16=True, dtype=torch.bfloat16) == [True, False]


@pytest.mark.parametrize("case", [case for case in LANGUAGE if case not in SLOW])
def test_across_two_devices(agrees, case):
    assert agrees(case, *SPREAD, family="llama", depth=3) == [True, True]


@pytest.mark.parametrize(
    "case", ["align masked", "generate: masked", "dp-tune: encoder", "fingerprint create: images"]
)
def test_other_models_across_two_devices(agrees, case):
    assert agrees(case, *SPREAD, depth=8) == [True, True]


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoehybrid"])
@pytest.mark.parametrize(
    "case", ["edit", "generate: steered", "eval", "align sft: adapter", "dp-tune"]
)
def test_experts_and_hybrids_across_two_devices(agrees, case, family):
    assert agrees(case, *SPREAD, float64=False, family=family, depth=4) == [True, True]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoehybrid"])
@pytest.mark.parametrize("device_map", [None, "auto"])
def test_a_device_loses_no_speed_up(inputs, family, device_map, monkeypatch):
    """A speed-up that fails its check is dropped quietly, so results would not show this."""
    monkeypatch.setattr(probing, "_FOUND", {})
    checkpoint = open_checkpoint(inputs(family=family, depth=4).get("gpt2"))

    def traits(**options):
        new_reader(model := load_model(checkpoint, RunOptions(**options)), 8, sharing=True)
        return model.traits

    with plugged_in(float64=False):
        assert traits(device_map=device_map) == traits(device="cpu")


@pytest.mark.parametrize(
    "command", sorted({*map(command_of, VISION), *SERVICES, "mpc-infer", "mpc-infer calibrate"})
)
def test_what_cannot_spread_says_so(inputs, command, tmp_path):
    ran = tllm(*command.split(), *inputs().arguments(command, tmp_path), *SPREAD)
    assert ran.status == 2
    assert "runs on one device" in ran.stderr


@pytest.mark.parametrize(
    ("command", "flags", "said"),
    [
        ("generate", ["--device", "cpu", *SPREAD], "Give only one"),
        ("generate", ["--device", "sim:1", *SPREAD], "Give only one"),
        ("mpc-infer calibrate", ["--device", "sim"], "runs on the CPU"),
    ],
)
def test_a_device_is_not_ignored(inputs, command, flags, said, tmp_path):
    ran = tllm(*command.split(), *inputs().arguments(command, tmp_path), *flags)
    assert ran.status == 2
    assert said in ran.stderr


def test_private_inference_says_that_it_has_no_kernels_for_the_device(inputs, tmp_path):
    line = ["mpc-infer", "query", *inputs().arguments("mpc-infer query", tmp_path)]
    with plugged_in():
        found = tllm(*line, "--device", "sim").result
    assert "no kernels for sim:0" in found["warnings"][0]
    assert found["metrics"]["text"] == tllm(*line).result["metrics"]["text"]
