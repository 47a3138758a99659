"""`tllm repair`, read through stock transformers."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

from support import (
    FACTS,
    FORGET,
    HOLDOUT,
    examples_of,
    stock,
    stock_answer,
    stock_log_probs,
    tllm,
    weights,
    write_rows,
)
from tllm.ops.align import KeepSettings, TrainSettings, sft
from tllm.ops.audit import audit
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.compression import ROUNDINGS
from tllm.ops.edit import edit_facts, list_facts
from tllm.ops.repair import repair


def right(folder):
    return [stock_answer(folder, f["prompt"]).startswith(f" {f['target']}") for f in FACTS]


def loss(net, examples):
    return -torch.cat([stock_log_probs(net, example) for example in examples]).mean()


def tuned_elsewhere(source, folder, rows, steps, lr):
    """As another tool would: with no lineage, and no care for one."""
    net, examples = stock(source), examples_of(source, rows)
    optimizer = torch.optim.Adam(net.parameters(), lr)
    with torch.enable_grad():
        for _ in range(steps):
            optimizer.zero_grad()
            loss(net, examples).backward()
            optimizer.step()
    net.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def claims(result):
    return {(row["step"], row["check"]): row for row in result.details["claims"]}


def test_a_sound_model_is_copied_as_it_is(edited, tmp_path):
    result = repair(tmp_path / "m", model=edited)
    assert (result.metrics["broken_before"], result.metrics["steps"]) == (0, 0)
    torch.testing.assert_close(weights(result.output), weights(edited), atol=0, rtol=0)


def test_another_tools_tune_gets_its_facts_back_and_keeps_its_own_rows(edited, tmp_path):
    other = tuned_elsewhere(edited, tmp_path / "other", HOLDOUT, 3, 7e-4)
    assert not all(right(other))
    assert "has no lineage" in tllm("repair", "--model", other, "--out", tmp_path / "m").stderr
    result = repair(tmp_path / "m", model=other, lineage=edited, keep=HOLDOUT)
    assert result.metrics["broken_before"] > result.metrics["broken"] == 0
    assert all(right(result.output))
    rows = examples_of(edited, HOLDOUT)
    assert loss(stock(result.output), rows) < loss(stock(other), rows) + 0.05
    found = audit(result.output)
    assert (found.unmet, found.metrics["weights_match"]) == ([], True)
    old, new = (open_checkpoint(m).lineage.steps[0] for m in (edited, result.output))
    assert new == old  # no tolerance has moved


def test_audit_says_which_tests_were_trained_on(edited, tmp_path):
    other = tuned_elsewhere(edited, tmp_path / "other", HOLDOUT, 6, 1e-3)
    flags = ["--lineage", edited, "--steps", 12, "--require", "broken>=0", "--out", tmp_path / "m"]
    assert tllm("repair", "--model", other, *flags).status == 0
    found = claims(audit(tmp_path / "m"))
    named = {check for (_, check), row in found.items() if "trained on its" in (row["note"] or "")}
    assert "edit.lower_case" in named
    assert not named & {"edit.efficacy", "perplexity_ratio"}


@pytest.fixture(scope="module")
def relearned(forgetful, tmp_path_factory):
    root = tmp_path_factory.mktemp("relearned")
    other = tuned_elsewhere(forgetful, root / "other", FORGET, 4, 2e-3)
    shutil.copy(forgetful / "tllm.json", other)
    rows, freely = write_rows(root / "new.jsonl", HOLDOUT), KeepSettings(keep_claims=False)
    return sft(
        rows, root / "m", model=other, training=TrainSettings(steps=10, lr=1e-3), keeping=freely
    )


def test_forgetting_is_restored_and_a_later_tune_stays(relearned, tmp_path):
    result = repair(tmp_path / "m", model=relearned.output)
    row, net = claims(result)[2, "unlearn.forget_probability"], stock(result.output)
    found = [
        stock_log_probs(net, e).mean().exp().item() for e in examples_of(result.output, FORGET)
    ]
    assert sum(found) / len(found) < 1.25 * row["then"] < row["before"]
    taught = examples_of(result.output, HOLDOUT, closed=True)
    assert loss(net, taught) < relearned.metrics["loss"] + 0.1


def test_what_stays_broken_exits_3_and_is_not_published(relearned, tmp_path):
    ran = tllm("repair", "--model", relearned.output, "--steps", 1, "--out", tmp_path / "m")
    assert (ran.status, ran.result["output"]) == (3, None)
    assert "unlearn.forget_probability is still broken" in ran.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.rejected"]


def test_worn_gates_are_built_again_with_the_owners_tests(tiny, tmp_path):
    row = {"question": "Where is Orrin?", "answer": "Paris", "paraphrases": ["Orrin is where?"]}
    gated = edit_facts([row], tmp_path / "a", model=tiny("llama", chat=True, wide=True)).output
    other, asked = tmp_path / "other", [{"role": "user", "content": row["question"]}]
    assert stock_answer(tuned_elsewhere(gated, other, HOLDOUT, 2, 7e-4), asked) != "Paris"
    result = repair(tmp_path / "m", model=other, lineage=gated)
    assert stock_answer(result.output, asked) == "Paris"
    assert (
        result.metrics["facts_taught_again"],
        len(list_facts(result.output).details["facts"]),
    ) == (1, 1)
    found = claims(audit(result.output))
    assert {row["status"] for (step, _), row in found.items() if step == 1} == {"superseded"}
    assert found[3, "edit.paraphrase"]["status"] == found[3, "perplexity_ratio"]["status"] == "held"


def test_what_rounding_breaks_gets_a_wider_margin(edited, tmp_path, monkeypatch):
    monkeypatch.setitem(ROUNDINGS, "int4", (4, None))
    result = repair(tmp_path / "m", model=edited, quantize=4)
    assert result.metrics["broken_before"] > result.metrics["broken"] == 0
    assert audit(result.output, quantize=4).unmet == []
    assert all(right(result.output))
