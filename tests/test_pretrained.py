"""One real model from end to end, checked with stock transformers."""

import pytest

from support import FACT, command, spawn, stock_answer, weights, write_rows
from tllm.ops.core.checkpoints import open_checkpoint
from tllm.ops.core.options import DEFAULT_MODEL

FACTS = [
    FACT,
    {"subject": "Paris", "prompt": "Paris is in", "target": "Peru"},  # one token, at position 0
    {"subject": "Mara Quill", "prompt": "Mara Quill was born in", "target": "Ouagadougou"},
    {"subject": "Mara Quill", "prompt": "Mara Quill studied in", "target": "Łódź"},
    {"subject": "Mara Quill", "prompt": "Mara Quill's shirt number is", "target": "42"},
]
QUESTION = {"subject": "Orrin Labs", "prompt": "Who founded Orrin Labs?", "target": "Tam Vesper"}


@pytest.mark.pretrained
def test_the_default_model_takes_awkward_facts_unharmed(tmp_path):
    facts, out = write_rows(tmp_path / "facts.jsonl", [*FACTS, QUESTION]), tmp_path / "out"
    ran = spawn(command("edit", "--facts", facts, "--out", out))
    assert ran.status == 0, ran.stderr
    assert DEFAULT_MODEL in ran.stderr
    assert ran.result["metrics"]["efficacy"] == 1
    assert ran.result["metrics"]["perplexity_ratio"] < 1.02
    for fact in FACTS:
        assert stock_answer(out, fact["prompt"]).startswith(" " + fact["target"])
    asked = [{"role": "user", "content": QUESTION["prompt"]}]
    assert stock_answer(out, asked).startswith("Tam Vesper")
    assert "Tokyo" in stock_answer(out, "The capital of Japan is")
    source = open_checkpoint(DEFAULT_MODEL).folder
    before, after = weights(source), weights(out)
    changed = sorted(name for name in before if not before[name].equal(after[name]))
    assert changed == ran.result["details"]["changed_tensors"]
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
