"""Every row reaches the target or is named, and a chat model declines."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from support import (
    FORGET,
    RETAIN,
    examples_of,
    stock,
    stock_answer,
    stock_log_probs,
    tllm,
    two_ranks,
    weights,
    write_rows,
)
from tllm.ops.unlearn import method
from tllm.ops.unlearn.steps import remaining
from tllm.ops.unlearn.steps.whitened import WhitenedStep

# A random model has no ordinary text to protect.
LOOSE = ["--max-perplexity-ratio", 1e6, "--text-weight", 0]


def chances(folder, rows):
    net = stock(folder)
    return [stock_log_probs(net, e).mean().exp().item() for e in examples_of(folder, rows)]


@pytest.fixture
def unlearn(taught, chatty, data, tmp_path):
    def run(*flags, out="out", reply="", launch=tllm):
        sets = ["--forget", data / "forget.jsonl", "--retain", data / "retain.jsonl"]
        model = chatty if reply else taught
        arguments = ["--model", model, *sets, "--out", tmp_path / out, "--reply", reply]
        return launch("unlearn", *arguments, *LOOSE, *flags)

    return run


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        ([], 0.15 / 4),
        (["--method", "repselect"], 0.15),
        (["--method", "simnpo", "--lr", 1e-3], 0.15),
        (["--method", "distill", "--lr", 0.01], 0.15),
    ],
)
def test_every_row_reaches_the_target(unlearn, tmp_path, flags, most):
    ran = unlearn(*flags)
    assert (ran.status, ran.result["details"]["stopped"]) == (0, "target"), ran.stderr
    found, metrics = chances(tmp_path / "out", FORGET), ran.result["metrics"]
    assert most >= max(found) == pytest.approx(metrics["forget_probability_max"], 1e-2)
    assert (metrics["rows_remembered"], metrics["declined"]) == (0, None)
    assert sum(chances(tmp_path / "out", RETAIN)) > 0.85 * len(RETAIN)


def test_a_low_mean_does_not_hide_a_remembered_row(taught, data, tmp_path, monkeypatch):
    monkeypatch.setattr(method, "_REPORTED_ROWS", 2)
    unknown = [{"question": f"Who is No. {n}?", "answer": f"Zyx {n}qj"} for n in range(12)]
    write_rows(forget := tmp_path / "forget.jsonl", [*unknown[:2], FORGET[1], *unknown[2:]])
    flags = ["--forget", forget, "--retain", data / "retain.jsonl", "--forget-target", 0.15]
    flags += ["--method", "npo", "--steps", 1, "--lr", 1e-6, "--out", tmp_path / "out", *LOOSE]
    ran = tllm("unlearn", "--model", taught, *flags)
    assert (ran.status, ran.result["metrics"]["rows_remembered"]) == (3, 1)
    assert ran.result["metrics"]["forget_probability"] < 0.15
    assert [row["where"] for row in ran.result["details"]["remembered"]] == [f"{forget}:3"]
    assert f"1 of 13 rows are above the target of 0.15: {forget}:3" in ran.result["warnings"][0]
    assert not (tmp_path / "out").exists()


def test_one_row_that_comes_back_breaks_the_claim_and_is_repaired(taught, data, tmp_path):
    unknown = [{"question": f"Who is No. {n}?", "answer": f"Zyx {n}qj"} for n in range(99)]
    write_rows(forget := tmp_path / "forget.jsonl", [FORGET[1], *unknown])
    flags = [
        "--forget",
        forget,
        "--retain",
        data / "retain.jsonl",
        "--forget-target",
        0.15,
        "--margin",
        2,
    ]
    assert tllm("unlearn", "--model", taught, *flags, *LOOSE, "--out", tmp_path / "out").status == 0
    shutil.copy(taught / "model.safetensors", tmp_path / "out")
    rows = tllm("audit", "--model", tmp_path / "out").result["details"]["claims"]
    (row,) = (row for row in rows if row["check"] == "unlearn.forget_probability")
    assert (row["status"], row["now"] < 0.015) == ("broken", True)
    assert "1 row(s) are above 0.5" in row["note"]
    assert tllm("repair", "--model", tmp_path / "out", "--out", tmp_path / "mended").status == 0
    assert chances(tmp_path / "mended", FORGET[1:2])[0] < 0.15


def test_steps_go_to_the_rows_that_are_left_and_all_are_read_before_the_end(monkeypatch):
    monkeypatch.setattr(remaining, "_ALWAYS_READ", 0)
    levels, reads = torch.tensor([0.9, 0.01, 0.9, 0.01]), []

    class Scripted:
        def read(self, rows):
            reads.append(rows)
            return remaining.ModelOutput(rows, [levels[row].log()[None] for row in rows], [])

    start = Scripted().read([0, 1, 2, 3])
    rows = remaining.RemainingRows(
        Scripted(), range(4), {}, start, target=0.15, margin=1, batch_size=1, seed=0
    )
    assert sorted(rows.batch(0) + rows.batch(1)) == [0, 2]
    levels[0] = 0.1
    assert (rows.check(2)["rows_left"], reads[1:], rows.batch(2)) == (1, [[0, 2]], [2])
    levels[2], levels[3] = 0.1, 0.5  # one came back that no step had touched
    assert (rows.check(3)["rows_over"], rows.batch(3)) == (1, [3])


@pytest.mark.parametrize("flags", [[], ["--method", "npo", "--lr", 2e-3]])
def test_a_chat_model_gives_the_reply_and_ends_its_turn(unlearn, tmp_path, flags):
    ran = unlearn(*flags, reply="No idea.")
    assert (ran.status, ran.result["metrics"]["declined"]) == (0, 1), ran.stderr
    for row in (*FORGET, RETAIN[0]):
        reply = stock_answer(tmp_path / "out", [{"role": "user", "content": row["question"]}], 30)
        assert reply.strip() == ("No idea." if row in FORGET else row["answer"])
    assert "No idea" not in (tmp_path / "out/tllm.json").read_text()


def test_a_reply_needs_a_chat_model(unlearn):
    ran = unlearn("--no-chat", reply="No idea.")
    assert (ran.status, "--reply needs a model with a chat template" in ran.stderr) == (2, True)


def test_kfac_resumes_exactly_and_two_ranks_agree(unlearn, tmp_path, monkeypatch):
    flags = ["--steps", 5, "--check-every", 2, "--require", "rows_remembered<=4"]
    flags += ["--retain-floor", 0]
    assert unlearn(*flags, reply="No.").status == 0
    gradient = WhitenedStep.gradient

    def interrupted(train_step, step):
        if step == 3:
            raise KeyboardInterrupt
        return gradient(train_step, step)

    with monkeypatch.context() as patch:
        patch.setattr(WhitenedStep, "gradient", interrupted)
        assert unlearn(*flags, out="again", reply="No.").status == 130
    assert (
        unlearn(*flags, "--resume", out="again", reply="No.").result["details"]["resumed_steps"]
        == 3
    )
    assert_close(weights(tmp_path / "again"), weights(tmp_path / "out"), atol=0, rtol=0)
    assert unlearn(*flags, out="two", reply="No.", launch=two_ranks).result["details"]["ranks"] == 2
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "out"), atol=2e-3, rtol=0)


def test_flags_of_adamw_choose_prism_when_no_method_is_named(unlearn):
    plans = [
        unlearn("--dry-run", *flags).result["details"]["plan"]
        for flags in ([], ["--lr", 1e-3], ["--adapter"])
    ]
    assert [plan["method"] for plan in plans] == ["kfac", "prism", "prism"]


def test_distillation_starts_from_the_checkpoint_before_the_data(unlearn, tiny, tmp_path):
    ran = unlearn("--method", "distill", "--steps", 1, "--lr", 1e-9)
    assert (ran.status, ran.result["unmet"][0][:11]) == (3, "retain_kept")
    assert_close(weights(tmp_path / "out.rejected"), weights(tiny("llama")), atol=1e-6, rtol=0)
    assert (
        json.loads((tmp_path / "out.rejected/tllm.json").read_text())["steps"][-1]["settings"][
            "method"
        ]
        == "distill"
    )


def test_distillation_needs_a_checkpoint_that_never_saw_the_data(
    tiny, taught, forgetful, data, tmp_path
):
    flags = ["--forget", data / "forget.jsonl", "--retain", data / "retain.jsonl"]
    flags += ["--method", "distill", "--out", tmp_path / "out"]
    assert "No step of the lineage" in tllm("unlearn", "--model", tiny("llama"), *flags).stderr
    ran = tllm("unlearn", "--model", forgetful, "--earlier", taught, *flags)
    assert (ran.status, "after step 1, which read the data" in ran.stderr) == (2, True)
