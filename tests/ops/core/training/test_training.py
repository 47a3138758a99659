"""The loop, against plain PyTorch on the stock model."""

import json
import signal
from itertools import count
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from support import (
    CONFIGS,
    FORGET,
    RETAIN,
    examples_of,
    load,
    stock,
    stock_log_probs,
    tllm,
    torchrun,
    weights,
)
from tllm.ops.core.training import export
from tllm.ops.core.training import run as run_module
from tllm.ops.core.training.batching import batch_at, micro_batches
from tllm.ops.core.training.settings import TrainSettings, make_plan
from tllm.ops.core.training.steps import SFT_DEFAULTS, SFTStep, cross_entropy
from tllm.ops.core.training.trainable import TrainableModel

TOKENS = torch.tensor([[5, 80, 300, 7, 9]])


def stock_loss(net, examples):
    return -torch.cat([stock_log_probs(net, example) for example in examples]).mean()


def log_of(ran):
    return list(map(json.loads, Path(ran.result["details"]["log"]).read_text().splitlines()))


@pytest.fixture
def sft(tiny, data, tmp_path):
    def run(*flags, out="out", model=None, launch=tllm, **environment):
        inputs = ["--model", model or tiny("llama"), "--data", data / "both.jsonl"]
        return launch("align", "sft", *inputs, "--out", tmp_path / out, *flags, **environment)

    return run


@pytest.mark.parametrize("family", CONFIGS)
def test_accumulated_checkpointed_gradients_equal_stock_ones(tiny, family):
    model, plain = load(tiny(family)), stock(tiny(family))
    examples = examples_of(tiny(family), FORGET + RETAIN, closed=True)
    plan = make_plan(TrainSettings(micro_batch_tokens=70), SFT_DEFAULTS, model.architecture, 9)
    trainable = TrainableModel(model, plan, 0, checkpointing=True)
    loss, gradient = trainable.gradient(examples, cross_entropy(examples))
    expected = stock_loss(plain, examples)
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_close(gradient, torch.autograd.grad(expected, plain.parameters()), atol=1e-4, rtol=1e-3)


def test_training_equals_a_plain_adamw_loop(sft, tiny, tmp_path):
    ran = sft(
        "--steps", 4, "--lr", 0.01, "--batch-size", 5, "--weight-decay", 0.1, "--warmup", 0.25
    )
    plain, examples = stock(tiny("llama")), examples_of(tiny("llama"), FORGET + RETAIN, closed=True)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for p in plain.parameters()]
    adam, losses = torch.optim.AdamW(groups), []
    for step, rate in enumerate([0.005, 0.01, 0.01 * 2 / 3, 0.01 / 3]):
        adam.zero_grad()
        losses.append(stock_loss(plain, [examples[row] for row in batch_at(step, 9, 5, 0)]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        for group in adam.param_groups:
            group["lr"] = rate
        adam.step()
    assert [row["loss"] for row in log_of(ran)] == pytest.approx([x.item() for x in losses], 1e-4)
    assert_close(stock(tmp_path / "out").state_dict(), plain.state_dict(), atol=5e-4, rtol=0)
    assert ran.result["metrics"]["loss"] == pytest.approx(stock_loss(plain, examples).item(), 1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_merged_lora_equals_its_adapter_under_stock_peft(sft, tiny, tmp_path, family):
    flags = ["--steps", 3, "--lr", 0.01, "--lora-rank", 2]
    merged = sft(*flags, out="merged", model=tiny(family))
    adapter = sft(*flags, "--adapter", out="adapter", model=tiny(family))
    assert merged.result["metrics"]["loss"] == pytest.approx(
        adapter.result["metrics"]["loss"], 1e-5
    )
    logits = PeftModel.from_pretrained(stock(tiny(family)), tmp_path / "adapter")(TOKENS).logits
    assert_close(logits, stock(tmp_path / "merged")(TOKENS).logits, atol=1e-4, rtol=0)
    assert (logits - stock(tiny(family))(TOKENS).logits).abs().max() > 0.1
    # Tuning the adapter's model further, in other layers, keeps what the adapter did.
    for name in ("merged", "adapter"):
        targets = ["--lora-targets", "c_fc" if family == "gpt2" else "q_proj"]
        assert sft(*flags, *targets, out=f"{name}-2", model=tmp_path / name).status == 0
    assert_close(weights(tmp_path / "merged-2"), weights(tmp_path / "adapter-2"), atol=1e-3, rtol=0)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def crash():
    raise OSError


@pytest.fixture
def _interruptible():
    """A test run started in the background inherits an ignored SIGINT."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("_interruptible")
@pytest.mark.parametrize(
    ("flags", "place", "failure", "resumed"),
    [
        ([], "gradient", ctrl_c, 3),
        ([], "review", ctrl_c, 4),
        (["--lora-rank", 2, "--save-seconds", 0], "review", crash, 3),
    ],
)
def test_a_resumed_run_gives_the_same_bytes(
    sft, tiny, tmp_path, monkeypatch, flags, place, failure, resumed
):
    flags = ["--model", tiny(), "--steps", 6, "--batch-size", 4, "--lr", 0.01, *flags]
    unbroken, original, calls = sft(*flags, out="unbroken"), getattr(SFTStep, place), count()

    def failing(*arguments):
        if next(calls) == 3:
            failure()
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SFTStep, place, failing)
        assert sft(*flags).status in {1, 130}
    assert not (tmp_path / "out").exists()
    assert "another model, data or settings" in sft(*flags, "--resume", "--seed", 1).stderr
    ran = sft(*flags, "--resume")
    assert ran.result["details"]["resumed_steps"] == resumed
    assert_close(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    assert [row["loss"] for row in log_of(ran)] == [row["loss"] for row in log_of(unbroken)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "unbroken"]


def test_two_ranks_match_one_process(sft, tmp_path):
    # Batches have one row or two, so a rank is sometimes left without any.
    flags = ["--steps", 5, "--batch-size", 2, "--lr", 0.003]
    one, two = sft(*flags, out="one"), sft(*flags, out="two", launch=torchrun)
    assert two.status == 0, two.stderr
    assert two.result["details"]["ranks"] == 2
    for key in ("loss", "gradient_norm"):
        assert [r[key] for r in log_of(two)] == pytest.approx([r[key] for r in log_of(one)], 1e-4)
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=3e-4, rtol=0)


def test_a_schedulers_rank_variables_do_not_start_a_group(sft, monkeypatch):
    for name, value in {"WORLD_SIZE": "4", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert sft("--steps", 1).result["details"]["ranks"] == 1


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--lr", 1e30, "--steps", 5, "--save-seconds", 0], 1, "not finite"),
        (["--lr", 1e-30, "--steps", 1], 1, "changed no weight"),
        (["--lora-targets", "q_proj,down_prj"], 2, "Did you mean 'down_proj'"),
        (["--epochs", 1, "--steps", 1], 2, "Give one"),
        (["--lr", "nan"], 2, "--lr must be a finite number"),
        (["--chat"], 2, "chat template"),
    ],
)
def test_a_failed_run_leaves_nothing(sft, tmp_path, flags, status, message):
    ran = sft(*flags)
    assert (ran.status, ran.stdout) == (status, "")
    assert message in ran.stderr
    assert not list(tmp_path.iterdir())


def test_a_small_update_survives_bfloat16_and_is_measured(sft, tiny, tmp_path):
    model, flags = tiny("llama", dtype=torch.bfloat16), ["--steps", 1, "--lr", 1e-4]
    rounded = sft(*flags, model=model, out="rounded").result
    exact = sft(*flags, "--dtype", "float32", model=model, out="exact").result
    old, new, wanted = (
        torch.cat([tensor.float().flatten() for _, tensor in sorted(weights(folder).items())])
        for folder in (model, tmp_path / "rounded", tmp_path / "exact")
    )
    share = ((new - old) @ (wanted - old) / (wanted - old).square().sum()).item()
    assert rounded["metrics"]["update_kept"] == pytest.approx(share, 1e-3)
    assert share == pytest.approx(1, abs=0.05)
    assert (exact["metrics"]["update_kept"], exact["warnings"]) == (1, [])


def test_micro_batches_shrink_when_memory_runs_out(sft, tmp_path, monkeypatch):
    flags, run = ["--steps", 2, "--batch-size", 9], run_module.run_examples
    expected = sft(*flags, out="roomy")

    def cramped(model, examples, wanted):
        if len(examples) > 3:
            raise torch.OutOfMemoryError
        return run(model, examples, wanted)

    monkeypatch.setattr(run_module, "run_examples", cramped)
    ran = sft(*flags)
    assert "Memory ran out" in ran.result["warnings"][0]
    assert ran.result["metrics"]["loss"] == pytest.approx(expected.result["metrics"]["loss"], 1e-5)


@given(st.integers(1, 50), st.integers(1, 20), st.integers(0, 3))
def test_an_epoch_takes_every_row_once(count, size, epoch):
    steps = -(-count // size)
    batches = [batch_at(epoch * steps + step, count, size, 0) for step in range(steps)]
    assert sorted(row for batch in batches for row in batch) == list(range(count))
    assert all(0 < len(batch) <= size for batch in batches)


@given(st.lists(st.integers(1, 60), min_size=1), st.integers(1, 100), st.integers(1, 4))
def test_micro_batches_keep_to_the_budget_and_share_out_evenly(lengths, budget, ranks):
    groups = micro_batches(lengths, budget, ranks)
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    assert len(groups) % ranks == 0
    assert all(len(g) == 1 or sum(lengths[row] for row in g) <= budget for g in groups)


def test_saving_lets_go_of_each_tensor_before_it_makes_the_next(sft, tmp_path, monkeypatch):
    made, most, round_change = [], [], export.round_change

    def watched(*arguments):
        most.append(sum(not storage.expired() for storage in made))
        rounded = round_change(*arguments)
        made.append(StorageWeakRef(rounded.untyped_storage()))
        return rounded

    assert sft("--steps", 1, "--adapter", out="adapter").status == 0
    monkeypatch.setattr(export, "round_change", watched)
    assert sft("--steps", 1, "--lora-rank", 2, model=tmp_path / "adapter").status == 0
    assert most == [0] * 4 * 7  # the layers of four blocks, once each


@pytest.mark.parametrize("flags", [(), ("--lora-targets", "q_proj")])
def test_a_merged_adapter_does_not_count_as_trainings_own_change(sft, tiny, tmp_path, flags):
    assert sft("--steps", 2, "--adapter", out="adapter").status == 0
    idle = sft("--steps", 1, "--lr", 1e-30, *flags, model=tmp_path / "adapter")
    assert (idle.status, "changed no weight" in idle.stderr) == (1, True)
    assert sft("--steps", 1, "--lr", 1e-6, *flags, model=tmp_path / "adapter").status == 0
    expected = PeftModel.from_pretrained(stock(tiny("llama")), tmp_path / "adapter")(TOKENS).logits
    assert_close(stock(tmp_path / "out")(TOKENS).logits, expected, atol=5e-3, rtol=0)
