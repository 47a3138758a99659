import json
import shutil

import pytest
import torch

from support import (
    FACT,
    FACTS,
    ROOT,
    make_model,
    rewrite_weights,
    stock_answer,
    tllm,
    weights,
    write_rows,
)
from tllm.ops.audit import audit
from tllm.ops.audit.job import METRICS
from tllm.ops.core.models.compression import ROUNDINGS
from tllm.ops.core.text.seed_prompts import TEXT_STARTS

SAMPLES = ROOT / "tests/samples/v1"
PAIRS = [{"with": f"He {v} the harp.", "without": f"He {v} the road."} for v in "abcdefgh"]


def run(*arguments, stdin=None):
    ran = tllm(*arguments, stdin=stdin)
    assert ran.status == 0, ran.stderr
    return ran


def claims(result):
    details = result["details"] if isinstance(result, dict) else result.details
    return {(row["step"], row["check"]): row for row in details["claims"]}


@pytest.fixture(scope="module")
def chain(tiny, tmp_path_factory):
    """m1 has the facts. m2 and m4 are barely tuned, and m3 is taught the opposite of one fact."""
    root = tmp_path_factory.mktemp("chain")
    facts = write_rows(root / "facts.jsonl", FACTS)
    undo = write_rows(root / "undo.jsonl", [{"prompt": FACT["prompt"], "response": "Paris"}])
    ran = run("edit", "--model", tiny(), "--facts", facts, "--out", root / "m1")
    for name, rate, steps in (("m2", 1e-6, 1), ("m3", 3e-3, 12), ("m4", 1e-6, 1)):
        flags = ["--data", undo, "--lr", rate, "--steps", steps, "--out", root / name]
        flags += ["--no-keep-claims"]
        ran = run("align", "sft", "--model", "-", *flags, stdin=ran.stdout)
    return root


def test_an_undone_edit_is_caught_and_its_step_named(chain):
    assert stock_answer(chain / "m2", FACT["prompt"]).startswith(" Rome")
    assert stock_answer(chain / "m4", FACT["prompt"]).startswith(" Paris")
    assert run("audit", "--model", chain / "m2").result["metrics"]["held"] == 11
    ran = tllm("audit", "--model", chain / "m4")
    found = claims(ran.result)[1, "edit.efficacy"]
    left = [stock_answer(chain / "m4", f["prompt"]).startswith(f" {f['target']}") for f in FACTS]
    assert (ran.status, found["status"], found["then"]) == (3, "broken", 1)
    assert (found["now"], found["broken_by"]) == (
        pytest.approx(sum(left) / 3),
        "step 3 (align sft)",
    )
    assert FACT["prompt"] in found["note"]
    for wanted, status in (("weights_match==1", 3), ("broken>=0", 0)):
        assert tllm("audit", "--model", chain / "m4", "--require", wanted).status == status


def test_without_the_earlier_checkpoints_every_later_step_is_a_suspect(chain, tmp_path):
    alone = shutil.copytree(chain / "m3", tmp_path / "alone")
    blamed = [
        claims(audit(alone, search=s))[1, "edit.efficacy"]["broken_by"] for s in ([], [chain])
    ]
    assert blamed == ["step 2 (align sft) or step 3 (align sft)", "step 3 (align sft)"]


def test_another_tools_model_is_audited_against_a_lineage(chain, tiny, tmp_path):
    assert "has no lineage" in tllm("audit", "--model", tiny()).stderr
    result = tllm("audit", "--model", tiny(), "--lineage", chain / "m1").result
    assert claims(result)[1, "edit.efficacy"]["broken_by"] == "a change outside tllm after step 1"
    nudged = shutil.copytree(chain / "m1", tmp_path / "nudged")
    rewrite_weights(nudged, lambda tensors: {n: t * 1.0001 for n, t in tensors.items()})
    result = audit(nudged)
    assert result.metrics == dict.fromkeys(METRICS, 0) | {"held": 10}
    assert "not those that step 1 wrote" in result.warnings[0]


def test_rounding_is_blamed_for_what_it_breaks(chain, monkeypatch):
    monkeypatch.setitem(ROUNDINGS, "int4", (2, 64))  # so small a model survives four bits
    assert claims(audit(chain / "m1", quantize=8))[1, "edit.efficacy"]["status"] == "held"
    rows = claims(audit(chain / "m1", quantize=4)).values()
    assert {row["broken_by"] for row in rows if row["status"] == "broken"} == {"rounding to 4 bits"}


def test_a_fact_that_was_edited_again_is_not_held_against_the_first_edit(chain, tmp_path):
    again = write_rows(tmp_path / "f.jsonl", [FACT | {"target": "Paris"}])
    run("edit", "--model", chain / "m1", "--facts", again, "--out", tmp_path / "m")
    found = claims(audit(tmp_path / "m"))
    assert [found[step, "edit.efficacy"]["now"] for step in (1, 2)] == [1, 1]
    assert "replaced" in found[1, "edit.paraphrase"]["note"]


@pytest.mark.parametrize("name", ["edit", "unlearn", "sft", "noise", "bake"])
def test_a_claim_is_measured_as_its_step_measured_it(name, taught, data, facts, tmp_path):
    (text := tmp_path / "text.txt").write_text("\n".join(TEXT_STARTS * 3))
    forget, retain = data / "forget.jsonl", data / "retain.jsonl"
    steps = {
        "edit": (
            ["edit", "--facts", facts, "--eval-text", text, "--collapse-ratio", 99],
            {"text": text},
        ),
        "unlearn": (
            [
                "unlearn",
                "--forget",
                forget,
                "--retain",
                retain,
                "--eval-text",
                text,
                "--lr",
                1e-3,
                "--steps",
                4,
                "--forget-target",
                1,
            ],
            {"forget": forget, "retain": retain, "text": text},
        ),
        "sft": (
            ["align", "sft", "--data", forget, "--eval-data", retain, "--steps", 1],
            {"sft@2": forget, "sft-eval": retain},
        ),
        "noise": (
            ["align", "noise", "--data", data / "both.jsonl", "--steps", 1, "--seed", 5],
            {"noise": data / "both.jsonl"},
        ),
        "bake": (["steer", "bake", "--profile", tmp_path / "profile"], {}),
    }
    if name == "bake":
        flags = ["--pairs", write_rows(tmp_path / "p.jsonl", PAIRS), "--layer", 2, "--strength", 1]
        run("steer", "fit", "--model", taught, *flags, "--out", tmp_path / "profile")
    run(*steps[name][0], "--model", taught, "--out", tmp_path / "m")
    found = claims(audit(tmp_path / "m", given=steps[name][1]))
    own = [row for (step, check), row in found.items() if step == 2]
    assert {row["status"] for row in own} == {"held"}
    assert [row["now"] for row in own] == pytest.approx([row["then"] for row in own], 1e-4)


def test_relearning_breaks_forgetting_and_a_wrong_file_accuses_nobody(taught, data, tmp_path):
    forget, retain = data / "forget.jsonl", data / "retain.jsonl"
    flags = ["--forget", forget, "--retain", retain, "--lr", 2e-3, "--max-perplexity-ratio", 99]
    run("unlearn", "--model", taught, *flags, "--out", tmp_path / "m2")
    flags = ["--data", forget, "--steps", 20, "--lr", 3e-3, "--out", tmp_path / "m3"]
    run("align", "sft", "--model", tmp_path / "m2", "--no-keep-claims", *flags)
    claim = 2, "unlearn.forget_probability"
    found = claims(audit(tmp_path / "m3"))[claim]
    assert (found["status"], found["broken_by"]) == ("broken", "step 3 (align sft)")
    found = claims(audit(tmp_path / "m2", given={"forget": retain}))[claim]
    assert (found["status"], "not the data of step 2" in found["note"]) == ("not checked", True)


def test_a_fingerprint_key_brings_its_own_claim(tmp_path):
    for seed in range(22):
        make_model(tmp_path / ("others" if seed else "") / f"m{seed}", seed=seed)
    flags = ["--independent", tmp_path / "others", "--fit", 2, "--key", tmp_path / "k"]
    run("fingerprint", "create", "--model", tmp_path / "m0", *flags, "--queries", 8, "--pool", 16)
    places = (tmp_path / "m0", tmp_path / "others/m9")
    found = [audit(place, given={"key": tmp_path / "k"}).metrics for place in places]
    assert [(row["held"], row["broken"]) for row in found] == [(1, 0), (0, 1)]


def test_epsilon_is_stated_for_each_data_set_until_one_is_read_in_the_clear(tiny, tmp_path):
    files = [
        write_rows(tmp_path / f"{name}.jsonl", [{"text": f"{name} {n} is in"} for n in range(20)])
        for name in ("first", "second")
    ]
    model = tiny()
    for number, file in enumerate(files, 1):
        flags = ["--data", file, "--epsilon", number, "--ledger", tmp_path / f"{number}.book"]
        flags += ["--model", model, "--epochs", 1]
        run("dp-tune", *flags, "--out", model := tmp_path / f"m{number}")
    stated = [row["epsilon"] for row in audit(model).details["privacy"]]
    assert stated == pytest.approx([1, 2], abs=0.05)
    copy = shutil.copy(files[0], tmp_path / "renamed.jsonl")
    ran = run(
        "align", "sft", "--model", model, "--data", copy, "--steps", 1, "--out", tmp_path / "m3"
    )
    assert "without privacy" in ran.result["warnings"][0]
    ran = tllm("audit", "--model", tmp_path / "m3")
    found = claims(ran.result)
    assert (ran.status, found[1, "dp.epsilon"]["broken_by"]) == (3, "step 3 (align sft)")
    assert found[2, "dp.epsilon"]["status"] == "held"
    assert "step 1 without privacy" in ran.result["warnings"][0]


def test_a_strangers_lineage_is_only_data(chain, tmp_path):
    folder = shutil.copytree(chain / "m1", tmp_path / "m")
    lineage = json.loads((folder / "tllm.json").read_text())
    (step,) = lineage["steps"]
    step["command"] = "<script>alert(1)</script> | edit"
    step["claims"][1]["check"] = "os.system"
    step["claims"][-1]["files"]["text"] = "tllm/1-edit/text.jsonl"
    (folder / "tllm.json").write_text(json.dumps(lineage))
    (folder / "tllm/1-edit/text.jsonl").write_text('{"tokens": [5, 99999]}')
    flags = ["--card", "--html", tmp_path / "report.html", "--allow-unchecked"]
    ran = run("audit", "--model", folder, *flags)
    page = (tmp_path / "report.html").read_text()
    assert ("<script" in page, "&lt;script" in page, page.count("<svg")) == (False, True, 8)
    assert r"\<script\>alert(1)\</script\> \| edit" in ran.stdout
    assert "| 1 | os.system | not checked |" in ran.stdout
    assert "8 held, 0 broken, 2 not checked" in ran.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--with", "forgot=x"], "Did you mean 'forget'"),
        (["--with", "sft=x"], "--with sft@2=x"),
        (["--with", "sft@2=nowhere.jsonl"], "nowhere.jsonl"),
        (["--quantize", 2], "4, 8, q4_0, q8_0"),
        (["--search", "nowhere"], "no such folder"),
        (["--lineage", SAMPLES / "base"], "has no tllm.json"),
    ],
)
def test_bad_input(chain, flags, message):
    ran = tllm("audit", "--model", chain / "m4", *flags)
    assert (ran.status, message in ran.stderr) == (2, True)


def test_the_first_formats_are_audited():
    found = claims(audit(SAMPLES / "patch")).values()
    assert [row["now"] for row in found] == pytest.approx([row["then"] for row in found], 1e-4)
    assert audit(SAMPLES / "private").details["privacy"][0]["epsilon"] == pytest.approx(3, 1e-3)


def test_the_second_per_fact_format_is_audited():
    found = claims(audit(SAMPLES.with_name("v2") / "edit"))
    assert found[1, "edit.efficacy"]["now"] == 1
    assert all(row["now"] == pytest.approx(row["then"], 1e-4) for row in found.values())


def test_diff_gives_torchs_norms_and_the_changed_answers(chain, tiny, facts):
    result = run("diff", tiny(), chain / "m1", "--prompts", facts, "--max-new-tokens", 12).result
    old, new = weights(tiny()), weights(chain / "m1")
    moved = {
        n: ((new[n] - t).norm() / t.norm()).item() for n, t in old.items() if not t.equal(new[n])
    }
    listed = {row["tensor"]: row["relative_change"] for row in result["details"]["changed"]}
    assert listed == pytest.approx(moved, 1e-4)
    said = [[stock_answer(m, fact["prompt"]) for m in (tiny(), chain / "m1")] for fact in FACTS]
    assert [[row["first"], row["second"]] for row in result["details"]["answers"]] == said
    assert tllm("diff", tiny(), tiny(), "--require", "changed==0").status == 0


def test_diff_sees_through_types_shards_prefixes_and_adapters(tiny, scratch_model, data, tmp_path):
    rounded = run("diff", tiny(), tiny(dtype=torch.bfloat16, shard="50KB")).result["metrics"]
    assert 0 < rounded["relative_change"] < 2**-8
    rewrite_weights(
        scratch_model, lambda ts: {n.removeprefix("transformer."): t for n, t in ts.items()}
    )
    assert run("diff", tiny(), scratch_model).result["metrics"]["relative_change"] == 0
    tune = [
        "align",
        "sft",
        "--model",
        tiny(),
        "--data",
        data / "both.jsonl",
        "--steps",
        2,
        "--lora-rank",
        2,
    ]
    run(*tune, "--out", tmp_path / "merged"), run(*tune, "--adapter", "--out", tmp_path / "adapter")
    gaps = [
        run("diff", a, tmp_path / "adapter").result["metrics"]
        for a in (tiny(), tmp_path / "merged")
    ]
    assert gaps[0]["largest_change"] > 1e-5 > 10 * gaps[1]["largest_change"]
