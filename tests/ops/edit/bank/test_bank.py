"""Statements in added blocks, checked through stock transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from support import FACTS, stock, stock_answer, tllm, weights
from tllm.ops.audit import audit, diff
from tllm.ops.core.errors import InputError
from tllm.ops.edit import (
    EditSettings,
    RunOptions,
    edit_facts,
    list_facts,
    remove_facts,
    sync_facts,
)

TOWER, HARP, LAKE = FACTS
HOME = {"subject": "Mara Quill", "prompt": "Mara Quill comes from", "target": "Paris"}
ROWS = [TOWER, HARP, LAKE, HOME]
GROW = EditSettings(grow=True)
DRY = RunOptions(dry_run=True)


def holding(folder, rows=ROWS):
    return [stock_answer(folder, row["prompt"], 6).startswith(" " + row["target"]) for row in rows]


def logits(folder, text):
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    with torch.no_grad():
        return stock(folder)(**tokens).logits


@pytest.fixture(scope="module")
def source(tiny):
    return tiny(wide=True)


@pytest.fixture(scope="module")
def grown(source, tmp_path_factory):
    return edit_facts(ROWS, tmp_path_factory.mktemp("bank") / "m", model=source, settings=GROW)


def test_the_facts_are_in_new_blocks_alone(grown, source):
    assert all(holding(grown.output))
    assert grown.details["added_blocks"] == {"subjects": [3], "answers": [5]}
    assert diff(source, grown.output).metrics["changed"] == 0
    assert audit(grown.output).metrics["broken"] == 0


def test_text_about_nobody_is_untouched(grown, source):
    text = "The Louvre is in a city by the water"
    torch.testing.assert_close(logits(grown.output, text), logits(source, text), atol=0.01, rtol=0)


def test_a_model_with_no_biases_in_bfloat16(tiny, tmp_path):
    source = tiny("llama", dtype=torch.bfloat16, bos=True, wide=True)
    result = edit_facts(ROWS, tmp_path / "m", model=source, settings=GROW)
    assert all(holding(result.output))
    assert {tensor.dtype for tensor in weights(result.output).values()} == {torch.bfloat16}


def test_a_removal_spares_the_subjects_other_fact(grown, tmp_path):
    result = remove_facts([HARP], tmp_path / "m", model=grown.output)
    assert holding(result.output) == [True, False, True, True]
    assert {row["prompt"] for row in list_facts(result.output).details["facts"]} == {
        row["prompt"] for row in (TOWER, LAKE, HOME)
    }
    assert (result.metrics["removed"], result.metrics["removed_still_hold"]) == (1, 0)


def test_removing_every_fact_leaves_the_sources_logits(grown, source, tmp_path):
    result = remove_facts(ROWS, tmp_path / "m", model=grown.output)
    assert logits(result.output, HARP["prompt"]).equal(logits(source, HARP["prompt"]))


def test_a_sync_writes_only_the_changed_facts_units(grown, tmp_path):
    rows = [TOWER | {"target": "Paris"}, HARP, LAKE, HOME]
    result = sync_facts(rows, tmp_path / "m", model=grown.output)
    assert all(holding(result.output, rows))
    assert result.metrics["facts"] == 1
    name = "transformer.h.3.mlp.c_proj.weight"
    changed = (weights(result.output)[name] != weights(grown.output)[name]).any(1)
    assert changed.nonzero().flatten().tolist() == [0, 1]


def test_a_full_bank_needs_the_flag(grown, tmp_path):
    many = [{"subject": f"Orr {n}", "prompt": f"Orr {n} is in", "target": "a"} for n in range(50)]
    with pytest.raises(InputError, match="--grow"):
        edit_facts(many, tmp_path / "m", model=grown.output, options=DRY)
    planned = edit_facts(many, tmp_path / "m", model=grown.output, settings=GROW, options=DRY)
    assert planned.details["added_blocks"]["subjects"] == [3, 4]  # of 48 gates each
    assert {row["method"] for row in planned.details["understood"]} == {"bank"}


def test_damaged_units_are_refused(grown, tmp_path):
    copy = shutil.copytree(grown.output, tmp_path / "copy")
    (file,) = copy.glob("tllm/*/facts.jsonl")
    rows = [json.loads(line) | {"units": [7]} for line in file.read_text().splitlines()]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    facts = json.dumps(TOWER | {"target": "Paris"})
    ran = tllm("edit", "--model", copy, "--facts", "-", "--out", tmp_path / "m", stdin=facts)
    assert (ran.status, "estore" in ran.stderr) == (2, True)
    assert not (tmp_path / "m").exists()
