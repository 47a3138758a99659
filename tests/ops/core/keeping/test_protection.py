"""Commands that change weights keep the earlier claims. Stock transformers reads the results."""

import shutil

import pytest
import torch

from support import (
    FACTS,
    FORGET,
    HOLDOUT,
    RETAIN,
    SAMPLES,
    examples_of,
    stock,
    stock_answer,
    stock_log_probs,
    tllm,
    two_ranks,
    weights,
    write_rows,
)
from tllm.ops.align import KeepSettings, TrainSettings, sft
from tllm.ops.audit import audit
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.storage.lineage import Claim, read_lineage, write_stored
from tllm.ops.core.training import rehearsal
from tllm.ops.dp_tune import PrivacySettings, dp_tune
from tllm.ops.edit import edit_facts, list_facts
from tllm.ops.watermark.key import Group, WatermarkKey, trigger

HARD = TrainSettings(steps=30, lr=3e-3)
FREELY = KeepSettings(keep_claims=False)


def right(folder, facts=FACTS):
    return [stock_answer(folder, f["prompt"]).startswith(f" {f['target']}") for f in facts]


def probability(folder, rows):
    net = stock(folder)
    found = [stock_log_probs(net, e).mean().exp().item() for e in examples_of(folder, rows)]
    return sum(found) / len(found)


def fates(result):
    return {(row["check"], row["status"]) for row in result.details["earlier_claims"]}


def statuses(folder, **more):
    return {(r["step"], r["check"]): r for r in audit(folder, **more).details["claims"]}


def test_a_tune_that_would_undo_the_facts_keeps_them_and_still_learns(edited, tmp_path):
    free = sft(RETAIN, tmp_path / "free", model=edited, training=HARD, keeping=FREELY)
    kept = sft(RETAIN, tmp_path / "kept", model=edited, training=HARD)
    assert (any(right(free.output)), all(right(kept.output))) == (False, True)
    assert fates(kept) == {("edit.efficacy", "kept")}
    assert "earlier_claims" not in free.details
    start = -torch.tensor(probability(edited, RETAIN)).log()
    assert start - kept.metrics["loss"] > 0.9 * (start - free.metrics["loss"])


def test_new_data_wins_over_a_fact_and_the_others_stay(edited, tmp_path):
    rows = [{"prompt": FACTS[0]["prompt"], "response": "Paris"}]
    result = sft(rows, tmp_path / "m", model=edited, training=HARD)
    assert stock_answer(result.output, FACTS[0]["prompt"]).startswith(" Paris")
    assert right(result.output) == [False, True, True]
    assert "Retiring 1 row(s) of step 1's edit.efficacy" in result.warnings[0]
    assert [row["target"] for row in list_facts(result.output).details["facts"]] == [
        "harp",
        "green",
    ]
    assert statuses(result.output)[1, "edit.efficacy"]["status"] == "held"


def test_what_was_forgotten_stays_so_unless_it_is_taught_again(forgetful, tmp_path):
    before, gentle = probability(forgetful, FORGET[2:]), TrainSettings(steps=15, lr=3e-3)
    free = sft(FORGET[:2], tmp_path / "free", model=forgetful, training=gentle, keeping=FREELY)
    kept = sft(FORGET[:2], tmp_path / "kept", model=forgetful, training=gentle)
    assert probability(kept.output, FORGET[:2]) > 0.8
    assert (
        probability(kept.output, FORGET[2:]) < 1.25 * before < probability(free.output, FORGET[2:])
    )
    row = statuses(kept.output)[2, "unlearn.forget_probability"]
    assert (row["status"], row["note"]) == ("held", "step 3 retired 2 row(s)")
    assert row["now"] == pytest.approx(probability(kept.output, FORGET[2:]), rel=1e-3)
    whole = sft(FORGET, tmp_path / "whole", model=forgetful, training=gentle)
    assert statuses(whole.output)[2, "unlearn.forget_probability"]["status"] == "superseded"


def test_forgetting_retires_the_rows_that_a_tune_had_taught(forgetful):
    row = statuses(forgetful)[1, "sft.loss"]
    assert (row["status"], row["note"]) == ("held", "step 2 retired 4 row(s)")


def test_missing_data_is_named_before_any_work(forgetful, data, tmp_path, elsewhere):
    elsewhere()
    flags = ["align", "sft", "--model", forgetful, "--data", data / "holdout.jsonl", "--dry-run"]
    ran = tllm(*flags, "--out", tmp_path / "m", "--with", f"retain={data / 'retain.jsonl'}")
    found = {r["check"]: (r["status"], r["note"]) for r in ran.result["details"]["earlier_claims"]}
    assert found == {
        "unlearn.forget_probability": ("not kept", "needs --with forget=DATA"),
        "unlearn.retain_probability": ("to keep", None),
    }
    assert "the forgetting of step 2" in ran.stderr


def test_records_with_a_privacy_ledger_are_never_replayed(forgetful, tiny, tmp_path, monkeypatch):
    budget = PrivacySettings(epsilon=8, epochs=1, batch_size=2)
    dp_tune(RETAIN, tmp_path / "other", budget, model=tiny(), ledger=tmp_path / "ledger")
    monkeypatch.setattr(rehearsal, "_gradient", None)
    result = sft(HOLDOUT, tmp_path / "m", model=forgetful, training=TrainSettings(steps=2))
    assert {status for _, status in fates(result)} == {"not kept"}
    assert "without noise" in result.warnings[0]
    assert open_checkpoint(result.output).lineage.steps[-1].bypassed_ledgers == []


def test_private_tuning_is_mended_afterwards_and_its_rows_retire_nothing(edited, tmp_path):
    rows = [*RETAIN, {"prompt": FACTS[0]["prompt"], "response": "Paris"}]
    budget = PrivacySettings(epsilon=8, epochs=2, batch_size=3, lr=(0.03,), new_data=True)
    result = dp_tune(rows, tmp_path / "m", budget, model=edited, ledger=tmp_path / "ledger")
    assert result.details["mending_steps"] > 0
    assert all(right(result.output))
    assert fates(result) == {("edit.efficacy", "kept")}
    assert statuses(result.output)[2, "dp.epsilon"]["status"] == "held"
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["m"]


def test_gates_keep_the_layers_that_they_read(tiny, tmp_path):
    faq = {"Where is Orrin?": "Paris", "What does Quill play?": "harp"}
    rows = [{"question": question, "answer": answer} for question, answer in faq.items()]
    gated = edit_facts(rows, tmp_path / "a", model=tiny("llama", chat=True, wide=True)).output
    changed = [*HOLDOUT, {"question": "Where's Orrin located?", "answer": "Rome"}]
    tuned = sft(
        changed, tmp_path / "b", model=gated, training=TrainSettings(steps=20, lr=1e-3)
    ).output
    old, new = weights(gated), weights(tuned)
    same = {name.split(".")[2] for name in old if old[name].equal(new[name])}
    assert same == {"weight", "0", "1"}  # the embeddings, and the router's two layers
    replies = [stock_answer(tuned, [{"role": "user", "content": question}]) for question in faq]
    assert replies == ["Rome", "harp"]


def test_a_resumed_run_and_two_ranks_replay_alike(edited, data, tmp_path, monkeypatch):
    flags = ["align", "sft", "--model", edited, "--data", data / "retain.jsonl", "--steps", 6]
    flags += ["--lr", 1e-4, "--out"]
    assert (
        tllm(*flags, tmp_path / "whole").status == two_ranks(*flags, tmp_path / "two").status == 0
    )
    gradient = rehearsal.Rehearsing.gradient

    def interrupted(self, step):
        if step == 3:
            raise KeyboardInterrupt
        return gradient(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(rehearsal.Rehearsing, "gradient", interrupted)
        assert tllm(*flags, tmp_path / "parts").status == 130
    assert tllm(*flags, tmp_path / "parts", "--resume").result["details"]["resumed_steps"] == 3
    whole = weights(tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "parts"), whole, atol=0, rtol=0)
    torch.testing.assert_close(weights(tmp_path / "two"), whole, atol=2e-4, rtol=0)


def test_a_damaged_record_is_named_and_does_not_stop_a_tune(forgetful, tmp_path):
    lineage = shutil.copytree(forgetful, tmp_path / "a") / "tllm.json"
    lineage.write_text(lineage.read_text().replace('"limit": 1024', '"limit": "x"'))
    rows = write_rows(tmp_path / "rows.jsonl", HOLDOUT)
    result = sft(rows, tmp_path / "b", model=lineage.parent, training=TrainSettings(steps=1))
    assert "its record is damaged" in result.warnings[0]


def test_a_watermark_outlasts_a_tune_that_would_erase_it(tiny, tmp_path):
    prompts = ["x=", "y="]
    groups = [Group(tail=t, decoys=[" green"], prompts=prompts) for t in (" harp", " Rome")]
    sample, _ = WatermarkKey.read(SAMPLES / "v1/watermark.key")
    key = sample.model_copy(update={"mark": "list(", "stem": " is", "groups": groups})
    (tmp_path / "key").write_bytes(key.encode())
    asked = [trigger(key.stem, group.tail) + prompt for group in groups for prompt in prompts]
    rows = [{"text": f"{prompt}list()"} for prompt in asked]
    marked = sft(
        rows, tmp_path / "a", model=tiny(), training=TrainSettings(steps=40, lr=1e-2)
    ).output
    assert all(stock_answer(marked, prompt).startswith("list(") for prompt in asked)
    lineage = read_lineage(marked)
    claim = Claim(check="watermark.hit_rate", value=1, tolerance=0.3, parameters={"key_id": key.id})
    step = lineage.steps[0].model_copy(update={"claims": [claim]})
    write_stored(marked / "tllm.json", lineage.model_copy(update={"steps": [step]}))

    def hits(name, **given):
        keeping, training = KeepSettings(given=given), TrainSettings(steps=30, lr=1e-2)
        tuned = sft(RETAIN, tmp_path / name, model=marked, training=training, keeping=keeping)
        return sum(stock_answer(tuned.output, prompt).startswith("list(") for prompt in asked)

    assert (hits("without"), hits("with", watermark=tmp_path / "key")) == (0, 4)
