"""Listing, changing, removing and syncing the facts of tiny random models."""

import json
import shutil

import pytest

from support import FACT, FACTS, SAMPLES, stock_answer, tllm, write_rows
from tllm.ops.audit import audit
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.model import Model
from tllm.ops.edit import (
    EditSettings,
    RunOptions,
    division,
    edit_facts,
    list_facts,
    remove_facts,
    sync_facts,
)
from tllm.ops.edit.history import live_facts

TOWER, HARP, LAKE = FACT, FACTS[1], FACTS[2]
VESPER = {"subject": "Tam Vesper", "prompt": "Tam Vesper comes from", "target": "Paris"}
ANY_EFFICACY = RunOptions(require=("efficacy>=0",))
DRY = RunOptions(dry_run=True)


@pytest.fixture(scope="module")
def taught(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("taught") / "m"
    return edit_facts([TOWER, HARP, LAKE], out, model=tiny()).output


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """A machine that has only the checkpoint."""
    monkeypatch.setenv("TLLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TLLM_STATE", str(tmp_path / "state"))


def says(folder, fact):
    return stock_answer(folder, fact["prompt"], 6).startswith(" " + fact["target"])


def listed(folder):
    return [(row["prompt"], row["target"]) for row in list_facts(folder).details["facts"]]


def pairs(*facts):
    return [(fact["prompt"], fact["target"]) for fact in facts]


def hash_of(folder):
    return open_checkpoint(folder).weights_hash


def forbid_loading(monkeypatch):
    monkeypatch.setattr(Model, "__init__", None)


def test_rounds_end_at_the_weights_of_one_batch(taught, tiny, tmp_path):
    first = edit_facts([TOWER], tmp_path / "a", model=tiny()).output
    second = edit_facts([HARP, LAKE], tmp_path / "b", model=first)
    assert hash_of(second.output) == hash_of(taught)
    assert (second.metrics["facts"], second.metrics["earlier_efficacy"]) == (2, 1)


def test_removing_every_fact_gives_the_original_back(taught, tiny, tmp_path):
    prompts = tmp_path / "gone.txt"
    prompts.write_text(f"{TOWER['prompt']} Rome.\n\n{HARP['prompt'].upper()}\n- {LAKE['prompt']}\n")
    ran = tllm("edit", "--model", taught, "--remove", prompts, "--out", tmp_path / "m")
    assert (ran.status, ran.result["metrics"]["removed_still_hold"]) == (0, 0)
    assert hash_of(tmp_path / "m") == hash_of(tiny())
    assert tllm("edit", "list", "--model", tmp_path / "m").stdout == ""
    assert not any(b"harp" in file.read_bytes() for file in (tmp_path / "m").glob("tllm*/*/*"))
    counts = audit(tmp_path / "m").metrics
    assert (counts["broken"], counts["superseded"] > 0) == (0, True)


def test_the_checkpoint_alone_is_enough_to_remove_and_change(taught, elsewhere, tmp_path):
    moved = TOWER | {"target": "Paris"}
    result = edit_facts([moved], tmp_path / "m", model=taught, remove=[HARP])
    assert [says(result.output, fact) for fact in (moved, HARP, LAKE)] == [True, False, True]
    assert listed(result.output) == pairs(LAKE, moved)
    assert (result.metrics["removed_still_hold"], result.metrics["earlier_efficacy"]) == (0, 1)
    assert "the harm adds up" in result.warnings[0]


def test_a_removal_that_fails_is_rejected(taught, elsewhere, tmp_path):
    weak = EditSettings(finish=False, clip=1e-4)
    result = remove_facts([HARP], tmp_path / "m", model=taught, settings=weak)
    assert says(tmp_path / "m.rejected", HARP)
    assert result.unmet == ["removed_still_hold is 1; required <= 0.1"]


def test_a_fact_that_the_model_knew_is_no_failure_to_remove(tiny, tmp_path):
    known = {"prompt": HARP["prompt"], "target": "the"}
    said = stock_answer(tiny(), known["prompt"]).partition(" the")[0]
    known["prompt"] += said
    assert says(tiny(), known)
    first = edit_facts([known], tmp_path / "a", model=tiny(), options=ANY_EFFICACY)
    result = remove_facts([known], tmp_path / "b", model=first.output)
    assert says(result.output, known)
    assert "before any edit" in result.warnings[0]


def test_small_changes_are_written_on_top_until_they_add_up(taught, monkeypatch, tmp_path):
    monkeypatch.setattr(division, "_AMENDED_SHARE", 0.4)
    first = sync_facts([TOWER, HARP, LAKE, VESPER], tmp_path / "a", model=taught)
    assert first.details["written_facts"] == 1
    assert all(says(first.output, fact) for fact in (TOWER, HARP, LAKE, VESPER))
    second = sync_facts([TOWER, HARP, LAKE], tmp_path / "b", model=first.output)
    assert hash_of(second.output) == hash_of(taught)


def test_a_damaged_snapshot_is_not_used(tiny, elsewhere, tmp_path):
    first = edit_facts([TOWER], tmp_path / "a", model=tiny())
    next((tmp_path / "cache/snapshots").iterdir()).write_bytes(b"damaged")
    second = edit_facts([HARP], tmp_path / "b", model=first.output)
    assert second.details["written_facts"] == 1
    assert says(second.output, TOWER)


def test_facts_are_not_written_afresh_without_what_they_kept(tiny, tmp_path):
    (tmp_path / "keep.txt").write_text("The Louvre is in")
    first = edit_facts([TOWER], tmp_path / "a", model=tiny(), keep=tmp_path / "keep.txt")
    plan = edit_facts([HARP], tmp_path / "b", model=first.output, options=DRY)
    assert "Earlier edits had --keep" in plan.warnings[0]


def test_a_sync_with_nothing_to_do_loads_no_model(taught, monkeypatch, tmp_path):
    forbid_loading(monkeypatch)
    rows = tmp_path / "listed.jsonl"
    rows.write_text(tllm("edit", "list", "--model", taught).stdout)
    for source, out in ((taught, "a"), (tmp_path / "a", "b"), (tmp_path / "b", "a")):
        flags = ["--sync", "--force", "--require", "efficacy>=1", "--out", tmp_path / out]
        ran = tllm("edit", "--model", source, "--facts", rows, *flags)
        assert (ran.status, ran.result["details"]["changes"]["unchanged"]) == (0, 3), ran.stderr
    assert hash_of(tmp_path / "a") == hash_of(taught)
    assert listed(tmp_path / "a") == pairs(TOWER, HARP, LAKE)


def test_a_dry_sync_names_each_change(taught, monkeypatch, tmp_path):
    forbid_loading(monkeypatch)
    wanted = [TOWER, HARP | {"target": "green"}, VESPER]
    plan = sync_facts(wanted, tmp_path / "m", model=taught, options=DRY)
    assert [
        (row["change"], row["was"], row["target"]) for row in plan.details["changed_facts"]
    ] == [
        ("changed", "harp", "green"),
        ("added", "", "Paris"),
        ("removed", "green", ""),
    ]
    assert plan.details["changes"]["unchanged"] == 1
    assert LAKE["prompt"] in plan.warnings[0]


def test_a_sync_teaches_again_what_another_tool_undid(taught, tiny, tmp_path):
    undone = shutil.copytree(taught, tmp_path / "undone")
    shutil.copy(tiny() / "model.safetensors", undone)
    result = sync_facts([TOWER, HARP, LAKE], tmp_path / "m", model=undone)
    assert result.details["changes"]["taught_again"] == 3
    assert all(says(result.output, fact) for fact in (TOWER, HARP, LAKE))


def with_stored_facts(source, folder, rows, **parameters):
    """A copy whose step claims these facts."""
    shutil.copytree(source, folder)
    more = {"subject_start": 0, "chat": False, "probes": [{"kind": "efficacy", "passed": True}]}
    write_rows(folder / "tllm/1-edit/facts.jsonl", [more | row for row in rows])
    lineage = json.loads((folder / "tllm.json").read_text())
    lineage["steps"][0]["claims"][0]["parameters"] |= parameters
    (folder / "tllm.json").write_text(json.dumps(lineage))
    return folder


def numbered(count):
    return [{"subject": f"S{i}", "prompt": f"S{i} is in", "target": "Rome"} for i in range(count)]


def test_a_cut_file_does_not_wipe_the_facts(taught, tmp_path):
    full = with_stored_facts(taught, tmp_path / "full", numbered(30))
    with pytest.raises(InputError, match=r"remove 16 of the model's 30 facts.*--max-removed 16"):
        sync_facts(numbered(14), tmp_path / "m", model=full)
    (tmp_path / "empty.csv").write_text("Question,Answer\n")
    with pytest.raises(InputError, match="no records"):
        sync_facts(tmp_path / "empty.csv", tmp_path / "m", model=full)
    meant = sync_facts(numbered(14), tmp_path / "m", model=full, max_removed=16, options=DRY)
    assert meant.metrics["removed"] == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"remove": [{"prompt": "Mara Quill plays a"}]},
            "nearest is 'Mara Quill plays the' -> 'harp'",
        ),
        ({"remove": [HARP | {"target": "flute"}]}, "remove:1: .* is 'harp', not 'flute'"),
        ({"remove": [HARP], "facts": [HARP]}, "--remove has this fact too"),
        ({"remove": [HARP], "facts": [LAKE], "sync": True}, "Drop --remove"),
        ({"sync": True}, "needs --facts"),
        ({}, "Give --facts, --remove or both"),
    ],
)
def test_a_wrong_request_is_refused(taught, monkeypatch, tmp_path, arguments, message):
    forbid_loading(monkeypatch)
    with pytest.raises(InputError, match=message):
        edit_facts(**{"facts": None} | arguments, out=tmp_path / "m", model=taught)


def test_too_many_facts_stop_the_edit_before_the_model_loads(taught, tiny, monkeypatch, tmp_path):
    forbid_loading(monkeypatch)
    with pytest.raises(InputError, match=r"96 statements, and there are 97.*--grow"):
        edit_facts(numbered(94), tmp_path / "m", model=taught)
    questions = [{"prompt": f"Where is S{i}?", "target": "Rome"} for i in range(13)]
    with pytest.raises(InputError, match=r"12 questions, and there are 13.*--grow"):
        edit_facts(questions, tmp_path / "m", model=tiny("llama", chat=True))
    limited = EditSettings(max_perplexity_ratio=2)
    plan = edit_facts(numbered(94), tmp_path / "m", model=taught, settings=limited, options=DRY)
    assert "Expect misses" in plan.warnings[0]
    full = with_stored_facts(taught, tmp_path / "full", numbered(200))
    assert (
        remove_facts(numbered(1), tmp_path / "m", model=full, options=DRY).metrics["removed"] == 1
    )


def test_units_are_read_back_and_never_listed(taught, tmp_path):
    (row,) = numbered(1)
    banked = with_stored_facts(taught, tmp_path / "a", [row | {"units": [7, 2]}], banked=True)
    assert [old.fact.units for old in live_facts(open_checkpoint(banked)).values()] == [(7, 2)]
    assert list_facts(banked).details["facts"] == [row | {"chat": False}]
    with pytest.raises(InputError, match="'units' must be"):
        list_facts(with_stored_facts(taught, tmp_path / "b", [row | {"units": [-1]}]))
    (banked / "tllm/1-edit/facts.jsonl").unlink()
    with pytest.raises(InputError, match="an edit would clear them"):
        edit_facts([HARP], tmp_path / "m", model=banked)


def test_a_sample_is_scored_and_audited_but_every_fact_is_asked(tiny, tmp_path):
    facts = [TOWER, HARP, LAKE | {"neighbors": ["The sea is"]}]
    result = edit_facts(facts, tmp_path / "m", model=tiny(), settings=EditSettings(scored_facts=1))
    lines = (result.output / "tllm/1-edit/facts.jsonl").read_text().splitlines()
    kinds = [probe["kind"] for line in lines for probe in json.loads(line)["probes"]]
    assert [kinds.count(kind) for kind in ("efficacy", "prefix", "neighbor")] == [3, 1, 1]
    counts = audit(result.output).metrics
    assert (counts["broken"], counts["not_checked"]) == (0, 0)


def test_a_checkpoint_of_the_first_release_has_a_life(tmp_path):
    def says_rome(folder):  # this model is too small to end a word
        return stock_answer(folder, TOWER["prompt"], 1) == " Rome"

    old = SAMPLES / "v1/patch"
    assert listed(old) == pairs(TOWER)
    more = edit_facts([HARP], tmp_path / "a", model=old, options=ANY_EFFICACY).output
    assert (listed(more), says_rome(more)) == (pairs(TOWER, HARP), True)
    fewer = remove_facts([{"prompt": TOWER["prompt"]}], tmp_path / "b", model=more).output
    assert (listed(fewer), says_rome(fewer)) == (pairs(HARP), False)
    for folder, status in ((more, "held"), (fewer, "superseded")):
        first = audit(folder).details["claims"][0]
        assert (first["check"], first["status"]) == ("edit.efficacy", status)


def test_a_new_answer_to_a_reworded_question_is_refused_or_replaces_the_old(taught, tmp_path):
    old = {"subject": "How", "prompt": "How much is the Pro plan?", "target": "$29"}
    model = with_stored_facts(taught, tmp_path / "a", [old | {"subject_guessed": True}])
    new = [{"prompt": "What does the Pro plan cost?", "target": "$35"}]
    with pytest.raises(InputError, match=r"facts:1: .* '\$29' in the model.*--on-conflict"):
        edit_facts(new, tmp_path / "m", model=model)
    for choice, removed in (("last", 1), ("both", 0)):
        settings = EditSettings(on_conflict=choice)
        plan = edit_facts(new, tmp_path / "m", model=model, settings=settings, options=DRY)
        assert (plan.metrics["facts"], plan.metrics["removed"]) == (1, removed)
