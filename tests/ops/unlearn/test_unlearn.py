import json
from pathlib import Path
from statistics import fmean

import pytest
from torch.testing import assert_close

from support import FORGET, RETAIN, examples_of, stock, stock_log_probs, tllm, two_ranks, weights
from tllm.ops.unlearn.steps.gradients import UnlearnStep

# A random model has no ordinary text to protect.
LOOSE = ["--max-perplexity-ratio", 1e6, "--text-weight", 0, "--lr", 1e-3]


def stock_probability(folder, rows):
    net = stock(folder)
    return fmean(stock_log_probs(net, e).mean().exp().item() for e in examples_of(folder, rows))


def checks(ran):
    lines = Path(ran.result["details"]["log"]).read_text().splitlines()
    return [row for row in map(json.loads, lines) if "within_floor" in row]


@pytest.fixture
def unlearn(taught, data, tmp_path):
    def run(*flags, out="out", launch=tllm, **environment):
        sets = ["--forget", data / "forget.jsonl", "--retain", data / "retain.jsonl"]
        arguments = ["--model", taught, *sets, "--out", tmp_path / out, *LOOSE, *flags]
        return launch("unlearn", *arguments, **environment)

    return run


def test_prism_stops_at_the_target_and_reports_the_saved_weights(unlearn, tiny, data, tmp_path):
    ran = unlearn("--holdout", data / "holdout.jsonl", "--reference", tiny("llama"))
    metrics, details, out = ran.result["metrics"], ran.result["details"], tmp_path / "out"
    assert (details["stopped"], ran.result["warnings"]) == ("target", [])
    assert metrics["forget_probability_before"] > 0.9
    assert metrics["forget_probability_max"] <= 0.15
    assert (
        0.15 >= metrics["forget_probability"] == pytest.approx(stock_probability(out, FORGET), 1e-3)
    )
    assert (
        0.85 < metrics["retain_probability"] == pytest.approx(stock_probability(out, RETAIN), 1e-3)
    )
    reference = stock_probability(tiny("llama"), FORGET)
    assert metrics["reference_forget_probability"] == pytest.approx(reference, 1e-3)
    assert details["uncertainty"]["mia_loss"]["n"] == 6
    steps = json.loads((out / "tllm.json").read_text())["steps"]
    assert [step["command"] for step in steps] == ["align sft", "unlearn"]
    for path in [out / "tllm.json", *out.glob("tllm/*/*")]:
        assert not any(word in path.read_text() for word in ("Quill", "Vesper", "forget.jsonl"))


def test_the_floor_brings_back_the_last_good_weights_even_across_a_resume(
    unlearn, tmp_path, monkeypatch
):
    flags = ["--method", "graddiff", "--retain-weight", 0, "--check-every", 1, "--patience", 2]
    flags += ["--forget-target", 0, "--retain-floor", 0.95]
    ran = unlearn(*flags)
    good = [check for check in checks(ran) if check["within_floor"]]
    assert ran.result["details"]["stopped"] == "floor"
    assert ran.result["details"]["kept_step"] == good[-1]["step"] == checks(ran)[-3]["step"]
    assert ran.result["metrics"]["retain_kept"] == pytest.approx(good[-1]["retain_kept"], 1e-4)
    assert "below the floor" in ran.result["warnings"][0]
    gradient = UnlearnStep.gradient

    def interrupted(train_step, step):
        if step > good[-1]["step"]:
            raise KeyboardInterrupt
        return gradient(train_step, step)

    with monkeypatch.context() as patch:
        patch.setattr(UnlearnStep, "gradient", interrupted)
        assert unlearn(*flags, out="again").status == 130
    assert unlearn(*flags, "--resume", out="again").result["details"]["resumed_steps"]
    assert_close(weights(tmp_path / "again"), weights(tmp_path / "out"), atol=0, rtol=0)


def test_an_overshoot_steps_back_to_the_target(unlearn, tmp_path):
    flags = ["--method", "npo", "--check-every", 30, "--forget-target", 0.5, "--retain-floor", 0.5]
    (check,) = checks(unlearn(*flags))
    assert 0 < check["stepped_back"] < 1
    assert 0.4 < max(stock_probability(tmp_path / "out", [row]) for row in FORGET) <= 0.5


def test_running_out_of_steps_is_said_and_can_be_required_against(unlearn, tmp_path):
    ran = unlearn("--method", "rmu", "--steps", 1, "--require", "forget_probability<=0.2")
    assert (ran.status, ran.result["details"]["stopped"]) == (3, "steps")
    assert "steps ran out" in ran.result["warnings"][0]
    assert not (tmp_path / "out").exists()


def test_nothing_is_saved_if_no_check_is_within_the_floor(unlearn, tmp_path):
    ran = unlearn("--method", "npo", "--lr", 0.3, "--steps", 2)
    assert (ran.status, list(tmp_path.iterdir())) == (1, [])
    assert "below the floor" in ran.stderr


def test_two_sharded_ranks_match_one_process(unlearn, taught, tmp_path):
    flags = ["--steps", 4, "--check-every", 2, "--gradient-checkpointing", "--save-seconds", 0]
    flags += ["--text-weight", 1, "--require", "forget_probability<=1"]
    one = unlearn(*flags, out="one")
    two = unlearn(*flags, out="two", launch=two_ranks, ACCELERATE_USE_FSDP="true")
    assert two.status == 0, two.stderr
    assert (two.result["details"]["ranks"], two.result["details"]["sharded"]) == (2, True)
    for key in ("loss", "gradient_norm", "forget_probability"):
        assert [c[key] for c in checks(two)] == pytest.approx([c[key] for c in checks(one)], 5e-3)
    # Adam makes a whole step of a gradient near zero, so single weights can differ by rounding.
    start, alone, sharded = map(weights, (taught, tmp_path / "one", tmp_path / "two"))
    for name, weight in alone.items():
        assert (sharded[name] - weight).norm() <= 0.02 * (weight - start[name]).norm(), name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "rmu", "--layer", 4], "the layers are 0 to 3"),
        (["--method", "npo", "--layer", 1], "--layer is for"),
        (["--method", "graddiff", "--beta", 1], "--beta has no part"),
        (["--method", "kfac"], "--lr has no part in --method kfac"),
        (["--method", "distill", "--adapter"], "LoRA has no part"),
        (["--earlier", "gpt2"], "--earlier is for"),
        (["--sets", "somewhere"], "nothing is drawn"),
        (["--retain-floor", 90], "less than or equal to 1"),
        (["--reference", "no/such/folder"], "no such folder"),
    ],
)
def test_bad_settings_are_refused(unlearn, flags, message):
    ran = unlearn(*flags)
    assert ran.status == 2
    assert message in ran.stderr


def test_forgetting_pauses_while_retained_quality_is_repaired(unlearn, tmp_path, monkeypatch):
    flags = ["--method", "graddiff", "--retain-floor", 0.97, "--retain-weight", 0.01, "--lr", 3e-3]
    flags += ["--margin", 1000, "--check-every", 20]
    ran = unlearn(*flags)
    log = list(map(json.loads, Path(ran.result["details"]["log"]).read_text().splitlines()))
    met = next(c for c in checks(ran) if not c["rows_over"])
    assert not met["within_floor"]
    assert ["forget_loss" in row for row in log[met["step"] - 1 : met["step"] + 1]] == [True, False]
    assert ran.result["details"]["stopped"] == "target"
    assert stock_probability(tmp_path / "out", FORGET) <= 0.15
    assert ran.result["metrics"]["retain_kept"] >= 0.97
    gradient = UnlearnStep.gradient

    def interrupted(train_step, step):
        if step > met["step"]:
            raise KeyboardInterrupt
        return gradient(train_step, step)

    with monkeypatch.context() as patch:
        patch.setattr(UnlearnStep, "gradient", interrupted)
        assert unlearn(*flags, out="again").status == 130
    unlearn(*flags, "--resume", out="again")
    assert_close(weights(tmp_path / "again"), weights(tmp_path / "out"), atol=0, rtol=0)
