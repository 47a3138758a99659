"""An audit that passes has checked every claim, on the step's own data, against its goal."""

import json
import shutil

import pytest

from support import FORGET, RETAIN, ROOT, tllm, write_rows
from tllm.ops.core.storage.tolerances import rate_tolerance, tolerance
from tllm.ops.core.uncertainty import Estimate

FORGETTING = "unlearn.forget_probability"


def audited(model, *flags):
    ran = tllm("audit", "--model", model, *flags)
    return ran.status, {row["check"]: row for row in ran.result["details"]["claims"]}


def rewrite_claims(folder, change):
    lineage = json.loads((folder / "tllm.json").read_text())
    for step in lineage["steps"]:
        step["claims"] = list(map(change, step["claims"]))
    (folder / "tllm.json").write_text(json.dumps(lineage))


@pytest.fixture
def tuned(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", FORGET)
    flags = ["--data", rows, "--steps", 20, "--lr", 0.01, "--out", tmp_path / "m"]
    assert tllm("align", "sft", "--model", tiny(), *flags).status == 0
    return tmp_path / "m"


@pytest.fixture
def unlearn(taught, data, tmp_path):
    sets = ["--forget", data / "forget.jsonl", "--retain", data / "retain.jsonl"]
    return ["unlearn", "--model", taught, *sets, "--out", tmp_path / "m"]


def test_data_is_found_where_it_was_and_an_unchecked_claim_fails(tuned, tmp_path):
    assert audited(tuned)[0] == 0
    moved = (tmp_path / "rows.jsonl").rename(tmp_path / "moved.jsonl")
    status, found = audited(tuned, "--require", "broken<=0")
    assert (status, found["sft.loss"]["note"]) == (3, "needs --with sft=DATA")
    write_rows(tmp_path / "rows.jsonl", FORGET[:2])
    assert audited(tuned)[1]["sft.loss"]["status"] == "not checked"
    assert audited(tuned, "--allow-unchecked")[0] == 0
    assert audited(tuned, "--with", f"sft={moved}")[0] == 0


@pytest.mark.parametrize("moved", [False, True])
def test_other_data_that_would_pass_is_told_from_the_right(
    moved, unlearn, data, tmp_path, elsewhere
):
    assert tllm(*unlearn, "--lr", 2e-3, "--max-perplexity-ratio", 99).status == 0
    if moved:
        elsewhere()
    # The model never knew the holdout, so it looks well forgotten.
    for name, status in (("holdout", "not checked"), ("forget", "held")):
        found = audited(tmp_path / "m", "--with", f"forget={data / name}.jsonl")[1]
        assert found[FORGETTING]["status"] == status


def test_elsewhere_data_is_known_only_by_its_steps_weights(tuned, tmp_path, elsewhere):
    later = ["--data", write_rows(tmp_path / "b.jsonl", RETAIN), "--steps", 1, "--lr", 1e-7]
    tllm("align", "sft", "--model", tuned, *later, "--out", tmp_path / "apart/m")
    elsewhere()
    flags = ["--with", f"sft@1={tmp_path}/rows.jsonl", "--with", f"sft@2={tmp_path}/b.jsonl"]
    assert audited(tmp_path / "apart/m", *flags)[0] == 3
    assert audited(tmp_path / "apart/m", *flags, "--search", tmp_path)[0] == 0


def test_a_missed_target_fails_the_run_and_every_audit(unlearn, tmp_path):
    unlearn = [*unlearn, "--method", "prism"]
    ran = tllm(*unlearn, "--steps", 1)
    assert (ran.status, ran.result["output"], (tmp_path / "m").exists()) == (3, None, False)
    assert ran.result["metrics"]["forget_probability"] > 0.15
    old = shutil.copytree(tmp_path / "m.rejected", tmp_path / "old")
    rewrite_claims(old, lambda claim: {k: v for k, v in claim.items() if k != "goal"})
    for folder in (tmp_path / "m.rejected", old):
        status, found = audited(folder)
        assert (status, found[FORGETTING]["broken_by"]) == (3, "step 2 (unlearn)")
        assert "missed the goal of at most 0.15" in found[FORGETTING]["note"]
    assert tllm(*unlearn, "--steps", 1, "--require", "forget_probability<=1").status == 0
    assert audited(tmp_path / "m")[0] == 0


def test_a_small_probability_may_not_double(unlearn, tmp_path):
    flags = ["--lr", 2e-3, "--max-perplexity-ratio", 99, "--retain-floor", 0.1]
    now = tllm(*unlearn, *flags, "--forget-target", 0.04).result["metrics"]["forget_probability"]
    then = {"value": now / 2, "tolerance": 0.05, "parameters": {"limit": 1024}}  # as 0.1.0 has it
    rewrite_claims(tmp_path / "m", lambda c: c | then if c["check"] == FORGETTING else c)
    assert audited(tmp_path / "m")[1][FORGETTING]["status"] == "broken"


def test_tolerances_follow_the_scale_and_the_error():
    found = [tolerance(Estimate(0.001, 9, error)) for error in (None, 1e-4, 0.01)]
    assert found == pytest.approx([5e-5, 1e-4, 2.5e-4])
    rates = [(1, 10), (0.5, 100), (0, 10), (0, 100)]
    assert [rate_tolerance(*rate) for rate in rates] == pytest.approx([0.05, 0.05, 0, 0.01])


def test_preferences_are_audited_and_their_reversal_is_caught(tiny, tmp_path):
    model = tiny()
    for name, sides, steps in (("m1", ("Yes.", "No."), 4), ("m2", ("No.", "Yes."), 16)):
        pairs = [{"prompt": p, "chosen": sides[0], "rejected": sides[1]} for p in "abcd"]
        flags = ["--model", model, "--data", "-", "--steps", steps, "--lr", 1e-3]
        tllm("align", "dpo", *flags, "--out", model := tmp_path / name, stdin=json.dumps(pairs))
    assert audited(tmp_path / "m1")[0] == 0
    first = tllm("audit", "--model", model).result["details"]["claims"][0]
    assert (first["then"], first["now"], first["broken_by"]) == (1, 0, "step 2 (align dpo)")


def test_a_lineage_with_no_claim_does_not_pass(tuned):
    lineage = json.loads((tuned / "tllm.json").read_text())
    lineage["steps"][0]["claims"] = []
    (tuned / "tllm.json").write_text(json.dumps(lineage))
    assert (audited(tuned)[0], audited(tuned, "--allow-unchecked")[0]) == (3, 0)


def test_the_first_state_folder_still_knows_its_steps_and_budgets(tmp_path, monkeypatch):
    samples = ROOT / "tests/samples"
    monkeypatch.setenv("TLLM_STATE", str(shutil.copytree(samples / "v2/state", tmp_path / "state")))
    status, found = audited(samples / "v2/preferred", "--base", samples / "v1/base")
    assert (status, found["dpo.accuracy"]["now"]) == (0, 1)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "Lake 3 is green"}, {"text": "Another"}])
    flags = ["--model", samples / "v1/base", "--data", rows, "--epsilon", 2, "--dry-run"]
    assert "already has ε = 2.000" in tllm("dp-tune", *flags, "--out", tmp_path / "m").stderr
