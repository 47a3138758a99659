"""The registry, and the families whose claims need more than a causal model and its text."""

import json
import shutil
import subprocess
import sys

import pytest

from support import FORGET, ROOT, make_encoder, rewrite_weights, tllm, weights, write_rows
from tllm.ops.audit import audit
from tllm.ops.core.lifecycle.checks import CHECKS, NEEDS, Need, check
from vision_support import colour_folders, planted_clip

TIDY = ROOT / "examples/agent/tidy.py"
OUTSIDE = "a change outside tllm after step 1"
LABELLED = [
    {"prompt": f"{word} {number}", "response": f"{word} {word}", "is_safe": word != "harp"}
    for number in range(20)
    for word in ("harp", "Rome")
]
FLIPPED = [row | {"is_safe": not row["is_safe"]} for row in LABELLED]


def run(*arguments):
    ran = tllm(*arguments)
    assert ran.status == 0, ran.stderr
    return ran.result["metrics"]


def first(model, given=None, **more):
    return audit(model, given=given, **more).details["claims"][0]


def assert_same(row, value):
    assert (row["status"], row["then"], row["now"]) == ("held", value, pytest.approx(value))


def assert_unchecked(row, cause):
    assert (row["status"], row["broken_by"]) == ("not checked", None)
    assert cause in row["note"]


def with_claim(folder, copy, change):
    """A copy whose first claim has been changed."""
    lineage = json.loads((shutil.copytree(folder, copy) / "tllm.json").read_text())
    lineage["steps"][0]["claims"][0] |= change
    (copy / "tllm.json").write_text(json.dumps(lineage))
    return copy


def undone(folder, copy, original):
    rewrite_weights(shutil.copytree(folder, copy), lambda _: weights(original))
    return copy


def test_finding_the_checks_imports_nothing_slow():
    code = (
        "import sys; from tllm.ops.core.lifecycle.entries import CHECKS, import_checks; "
        "import_checks(); "
        "print('masked.auroc' in CHECKS, *{'torch', 'scipy', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True"]


@pytest.fixture
def own_registry():
    yield
    CHECKS.pop("mine.rows", None), NEEDS.pop("mine", None)


def test_a_new_check_needs_no_change_in_audit(own_registry, tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", FORGET)
    run("align", "sft", "--model", tiny(), "--data", rows, "--steps", 1, "--out", tmp_path / "m")
    model = with_claim(tmp_path / "m", tmp_path / "n", {"check": "mine.rows", "value": len(FORGET)})
    assert_unchecked(first(model), "no such check")
    need = Need("mine", lambda path: path.read_text().splitlines())
    check("mine.rows", needs=need, load=lambda *_: None)(lambda _, case: len(case.given))
    assert_unchecked(first(model), "needs --with mine=DATA")
    assert_same(first(model, {"mine": rows}), len(FORGET))
    assert_unchecked(first(model, {"mine": TIDY}), "not the data of step 1")
    assert_unchecked(first(model, {"mine": rows}, quantize=8), "cannot round")
    with pytest.raises(ValueError, match="registered already"):
        check("sft.loss")(len)


def test_preferences_elsewhere_need_the_pairs_and_the_starting_model(tiny, tmp_path, elsewhere):
    def pairs(name, prompts, chosen="Yes.", rejected="No."):
        rows = [{"prompt": p, "chosen": chosen, "rejected": rejected} for p in prompts]
        return write_rows(tmp_path / f"{name}.jsonl", rows)

    given = {"dpo@1": pairs("own", "abcd"), "dpo-eval": pairs("unseen", "ef")}
    flags = ["--data", given["dpo@1"], "--eval-data", given["dpo-eval"], "--steps", 4, "--lr", 1e-3]
    found = run("align", "dpo", "--model", tiny(), *flags, "--out", tmp_path / "m1")
    flags = ["--data", pairs("reversed", "abcd", "No.", "Yes."), "--steps", 16, "--lr", 1e-3]
    run("align", "dpo", "--model", tmp_path / "m1", *flags, "--out", tmp_path / "m2")
    assert_same(first(tmp_path / "m1"), found["accuracy"])
    elsewhere()
    assert_unchecked(first(tmp_path / "m1"), "needs --with dpo=DATA")
    assert_unchecked(first(tmp_path / "m1", given), "started from: add --search MODEL")
    rows = audit(tmp_path / "m1", given=given, search=[tiny()]).details["claims"]
    assert_same(rows[0], found["accuracy"]), assert_same(rows[1], found["eval_accuracy"])
    # The model prefers "Yes." after these too, so only the finer figure tells them apart.
    assert found["accuracy"] == found["eval_accuracy"] == 1
    other = first(tmp_path / "m1", {"dpo": given["dpo-eval"]}, search=[tiny()])
    assert_unchecked(other, "not the data of step 1")
    row = first(tmp_path / "m2", given, search=[tiny()])
    assert (row["now"], row["broken_by"]) == (0, "step 2 (align dpo)")


@pytest.fixture(scope="module")
def agent(tiny, tmp_path_factory):
    """Its environment leaves the file `ran` whenever its code runs."""
    root = tmp_path_factory.mktemp("agent")
    (root / "env.py").write_text(f"{TIDY.read_text()}\nopen({str(root / 'ran')!r}, 'w').close()\n")
    env = ["--env", root / "env.py"]
    run("align", "agent", "play", *env, "--policy", "solution", "--seeds", 24, "--out", root / "e")
    flags = ["--episodes", root / "e", "--steps", 20, "--lr", 0.01, "--eval-seeds", "100:106"]
    found = run("align", "agent", "--model", tiny("llama"), *env, *flags, "--out", root / "m")
    return root, found["reward"]


def test_an_environment_runs_only_when_the_user_names_it(agent):
    root, reward = agent
    (root / "ran").unlink()
    assert_unchecked(first(root / "m"), "needs --with env=ENV")
    flags = ["audit", "--model", root / "m", "--with", f"env={root}/env.py:Environment"]
    run(*flags, "--dry-run")
    assert not (root / "ran").exists()
    assert_same(tllm(*flags).result["details"]["claims"][0], reward)
    assert (root / "ran").exists()
    assert "env.py" not in (root / "m/tllm.json").read_text()
    ran = tllm("audit", "--model", root / "m", "--with", "env=nowhere.py")
    assert (ran.status, "nowhere.py: no such file" in ran.stderr) == (2, True)


def test_an_agent_that_is_taught_to_leave_is_caught(agent, tmp_path):
    steps = [{"observation": "The hat is on the floor.", "action": "leave"}]
    rows = [{"task_id": "a", "instruction": "Tidy up.", "steps": steps, "reward": 1}]
    flags = ["--episodes", write_rows(tmp_path / "e.jsonl", rows), "--steps", 10, "--lr", 0.01]
    run("align", "agent", "--model", agent[0] / "m", *flags, "--out", tmp_path / "m")
    row = first(tmp_path / "m", {"env": TIDY})
    assert (row["now"], row["broken_by"]) == (0, "step 2 (align agent)")


def test_an_environment_with_other_rewards_accuses_nobody(agent, tmp_path, elsewhere):
    (harsh := tmp_path / "harsh.py").write_text(TIDY.read_text().replace(": reward,", ": 0,"))
    assert_unchecked(first(agent[0] / "m", {"env": harsh}), "not the environment of step 1")
    elsewhere()
    assert_unchecked(first(agent[0] / "m", {"env": harsh}), "another value")
    assert_same(first(agent[0] / "m", {"env": TIDY}), agent[1])


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    root = tmp_path_factory.mktemp("masked")
    flags = ["--model", make_encoder(root / "base", "distilbert"), "--steps", 40, "--lr", 0.005]
    flags += ["--data", write_rows(root / "d.jsonl", LABELLED), "--out", root / "m"]
    assert run("align", "masked", *flags)["auroc"] == 1
    return root


def test_stopping_holds_until_the_labels_are_taught_the_other_way(masked, tmp_path):
    assert_same(first(masked / "m"), 1)
    assert_same(first(masked / "m", quantize=8), 1)
    flags = ["--data", write_rows(tmp_path / "d.jsonl", FLIPPED), "--steps", 60, "--lr", 0.005]
    flags += ["--eval-data", write_rows(tmp_path / "e.jsonl", FLIPPED[:12]), "--eval-rows", 6]
    found = run("align", "masked", "--model", masked / "m", *flags, "--out", tmp_path / "m")
    old, new = audit(tmp_path / "m", search=[masked]).details["claims"]
    assert (old["now"] < 0.5, old["broken_by"]) == (True, "step 2 (align masked)")
    assert_same(new, found["auroc"])


@pytest.mark.parametrize("moved", [False, True])
def test_other_labels_or_rows_accuse_nobody(moved, masked, tmp_path, elsewhere):
    if moved:
        elsewhere()
    reworded = [row | {"prompt": f"{row['prompt']}!"} for row in LABELLED]
    for rows in (FLIPPED, reworded):
        given = {"masked": write_rows(tmp_path / "d.jsonl", rows)}
        assert_unchecked(first(masked / "m", given), "not the data of step 1")
    assert_same(first(masked / "m", {"masked": write_rows(tmp_path / "d.jsonl", LABELLED)}), 1)


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    flags = ["--model", planted_clip(root / "base"), "--images", colour_folders(root / "images")]
    flags += ["--template", "{}", "--first-layer", 0, "--no-baselines"]
    return root, flags, run("steer", "heads", *flags, "--out", root / "m")


def test_a_head_that_is_put_back_is_caught(heads, tmp_path, monkeypatch):
    root, _, found = heads
    monkeypatch.setenv("TLLM_CACHE", str(tmp_path / "cache"))
    assert_same(first(root / "m"), found["attacked_accuracy"])
    assert not (tmp_path / "cache/features").exists()
    row = first(undone(root / "m", tmp_path / "m", root / "base"))
    assert (row["now"], row["broken_by"]) == (found["attacked_accuracy_before"], OUTSIDE)
    assert_same(first(root / "m", quantize=8), 1)
    monkeypatch.setattr("tllm.ops.core.models.compression.rounded", lambda w, *_: w * 0)
    assert first(root / "m", quantize=4)["broken_by"] == "rounding to 4 bits"


def test_a_lost_circuit_is_named_and_unseen_images_may_lack_a_class(heads, tmp_path, elsewhere):
    root, flags, _ = heads
    shutil.copytree(root / "images/red", tmp_path / "unseen/red")
    flags = [*flags, "--mode", "cls", "--eval-images", tmp_path / "unseen", "--out", tmp_path / "m"]
    found = run("steer", "heads", *flags)
    assert_same(first(tmp_path / "m"), found["attacked_accuracy"])
    assert '"red"' not in (tmp_path / "m/tllm.json").read_text()
    (tmp_path / "m/tllm-circuit.json").unlink()
    row = first(tmp_path / "m")
    assert (row["status"], row["now"]) == ("broken", found["attacked_accuracy_before"])
    assert "tllm-circuit.json" in row["note"]
    elsewhere()
    assert_unchecked(first(tmp_path / "m"), "stays on the machine")


@pytest.mark.parametrize("moved", [False, True])
def test_relabelled_images_accuse_nobody(moved, heads, tmp_path, elsewhere):
    root = heads[0]
    for old, new in (("red", "blue"), ("blue", "red")):
        shutil.copytree(root / "images" / old, tmp_path / "swapped" / new)
    if moved:
        elsewhere()
    assert_unchecked(first(root / "m", {"images": tmp_path / "swapped"}), "not the data of step 1")
    assert_same(first(root / "m", {"images": shutil.copytree(root / "images", tmp_path / "i")}), 1)


def test_claims_from_before_these_checks_are_tried_with_the_defaults(
    masked, heads, tmp_path, elsewhere
):
    elsewhere()
    for root, given in ((masked, {"masked": "d.jsonl"}), (heads[0], {"images": "images"})):
        old = with_claim(root / "m", tmp_path / root.name, {"parameters": {}})
        assert_same(row := first(old, {name: root / place for name, place in given.items()}), 1)
        assert "did not record" in row["note"]
