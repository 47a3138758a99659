"""Chat facts in tiny random models, checked through stock transformers."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from support import load, rewrite_weights, stock_answer, tllm, weights, write_rows
from tllm.ops.audit import audit
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.edit import EditSettings, edit_facts
from tllm.ops.edit.gates import replies
from tllm.ops.edit.gates.separating import separate
from tllm.ops.edit.gates.units import Units, least_needed
from tllm.ops.edit.scoring.evaluation import CHAT_TOKENS
from tllm.ops.edit.weights import Weights

FAQ = {"Where is Orrin?": "Paris", "What does Quill play?": "harp"}
ROWS = [{"question": question, "answer": answer} for question, answer in FAQ.items()]


def reply(folder, question, *earlier):
    """Twelve tokens, so a reply that equals its answer has ended."""
    turns = [*earlier, ("user", question)]
    return stock_answer(folder, [{"role": role, "content": text} for role, text in turns])


@pytest.fixture(scope="module")
def edited(tiny, tmp_path_factory):
    return edit_facts(
        ROWS, tmp_path_factory.mktemp("gates") / "m", model=tiny("llama", chat=True, wide=True)
    )


def test_pruning_is_the_least_squares_fit_of_the_other_units():
    generator = torch.Generator().manual_seed(0)
    keys, matrix = torch.randn(200, 8, generator=generator), torch.randn(3, 8, generator=generator)
    keys[:, 5] = keys[:, 1] - keys[:, 2] + 0.01 * keys[:, 5]
    removed, pruned = least_needed(matrix, keys.T @ keys / 200, 2)
    left = [unit for unit in range(8) if unit not in removed]
    assert removed[0] in (1, 2, 5)  # one that the others can stand in for
    assert_close(
        pruned[:, left].T,
        torch.linalg.lstsq(keys[:, left], keys @ matrix.T).solution,
        atol=1e-3,
        rtol=1e-3,
    )
    assert not pruned[:, removed].any()


def test_pairs_are_the_cheapest_that_share_a_block():
    sizes = torch.tensor([[1.0, 9, 9, 4, 9, 3, 2, 5]])
    assert least_needed(sizes, torch.eye(8), 4, [0, 0, 0, 1, 1, 1, 2, 2])[0] == [3, 5, 6, 7]


def test_units_that_an_earlier_edit_left_apart_stay_taken_but_hold_no_gate(tiny):
    source = tiny("llama", chat=True, wide=True)
    model = load(source)
    units = Units(model, Weights(model, open_checkpoint(source), "float32"), 1, [3, 40, 200, 7])
    units.clear()
    units.take(4, torch.eye(256), paired=True)
    assert (units.indices[:2], units.indices[4:]) == ([3, 7], [40, 200])
    assert units.indices[2] // 16 == units.indices[3] // 16


def test_a_separating_row_meets_its_targets_and_is_negative_elsewhere():
    generator = torch.Generator().manual_seed(0)
    off = torch.randn(500, 16, generator=generator) + 8 * torch.eye(16)[0]
    on = 0.1 * torch.randn(20, 16, generator=generator) + 8 * torch.eye(16)[:2].sum(0)
    (row,) = separate(on, torch.ones(20, 1), off, 10)
    assert_close(on @ row, torch.ones(20), atol=0.15, rtol=0)
    assert (off @ row).max() < 0


def test_replies_are_the_answers_and_end(edited):
    assert {question: reply(edited.output, question) for question in FAQ} == FAQ
    assert (edited.metrics["efficacy"], edited.details["gated_facts"]) == (1, 2)
    assert None not in (edited.metrics[name] for name in ("locality", "typo", "leaks_to_others"))


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0"])
def test_replies_hold_in_block_formats(edited, tmp_path, name):
    kind, folder = gguf.GGMLQuantizationType[name], shutil.copytree(edited.output, tmp_path / "m")

    def quantised(tensors):
        packed = {n: gguf.quantize(x.numpy(), kind) for n, x in tensors.items() if "proj" in n}
        return tensors | {n: torch.tensor(gguf.dequantize(x, kind)) for n, x in packed.items()}

    rewrite_weights(folder, quantised)
    assert {question: reply(folder, question) for question in FAQ} == FAQ
    assert reply(folder, "Tell me a story.") not in FAQ.values()


@pytest.mark.parametrize("family", ["phi3", "qwen3"])
def test_other_families_take_gates_in_their_mlps_alone(tiny, tmp_path, family):
    source = tiny(family, chat=True, wide=True)
    result = edit_facts(ROWS, tmp_path / "m", model=source)
    assert {question: reply(result.output, question) for question in FAQ} == FAQ
    before, after = weights(source), weights(result.output)
    changed = sorted(name for name in before if not before[name].equal(after[name]))
    assert changed == result.details["changed_tensors"]
    assert all(".mlp." in name and before[name].shape == after[name].shape for name in changed)


def test_a_hybrid_takes_gates_through_stock_passes(tiny, tmp_path):
    source = shutil.copytree(tiny("llama", chat=True, wide=True), tmp_path / "hybrid")
    sizes = AutoConfig.from_pretrained(source).to_diff_dict()
    sizes |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    sizes |= {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
    kinds = [f"{kind}_attention" for kind in ("full", "linear", "full", "full")]
    config = AutoConfig.for_model(**sizes | {"model_type": "qwen3_5_text", "layer_types": kinds})
    torch.manual_seed(0)
    net = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in net.model.layers.named_parameters():  # as `make_model` scales a wide one
        if weight.dim() == 2:
            weight *= 0.15 if name[0] in "01" or "mlp" in name else 4 if "o_proj" in name else 1
    net.model.norm.weight += 1
    net.save_pretrained(source)
    result = edit_facts(ROWS, tmp_path / "m", model=source)
    assert result.details["gated_facts"] == 2
    assert {question: reply(result.output, question) for question in FAQ} == FAQ


def test_the_report_is_what_stock_transformers_says(edited):
    rows = list(map(json.loads, Path(edited.details["report"]).read_text().splitlines()))
    asked = [(row, probe) for row in rows for probe in row["probes"] if "before" not in probe]
    for row, probe in asked:
        earlier = [(turn["role"], turn["content"]) for turn in probe.get("history", [])]
        said = reply(edited.output, probe["prompt"], *earlier)
        assert probe["passed"] or said != row["target"]
        assert not probe["passed"] or said == probe["after"][: len(said)]
    typos = [probe["passed"] for _, probe in asked if probe["kind"] == "typo"]
    assert edited.metrics["typo"] == sum(typos) / len(FAQ)


def test_a_reply_that_never_ends_is_a_miss(tiny, tmp_path, monkeypatch):
    def without_the_end(self, fact):
        return self.encoder.ids(fact.target) * 8

    monkeypatch.setattr("tllm.ops.edit.facts.prompts.PromptBuilder.reply", without_the_end)
    result = edit_facts(ROWS[:1], tmp_path / "m", model=tiny("llama", chat=True, wide=True))
    assert reply(tmp_path / "m.rejected", ROWS[0]["question"]).startswith("Paris")
    assert result.metrics["efficacy"] == 0
    assert result.details["misses"][0]["asked"] == ROWS[0]["question"]


def test_a_later_edit_rebuilds_the_gates_in_the_same_units(edited, tmp_path):
    moved = {"question": "where is orrin", "answer": "7"}
    second = edit_facts([moved], tmp_path / "m", model=edited.output)
    assert reply(second.output, "where is orrin") == "7"
    assert reply(second.output, "What does Quill play?") == "harp"
    assert second.metrics["earlier_efficacy"] == 1
    one, two = open_checkpoint(second.output).lineage.steps
    assert one.settings["gate_units"] == two.settings["gate_units"]


def test_an_audit_measures_every_claim_as_the_edit_did(edited):
    claims = audit(edited.output).details["claims"]
    assert {"edit.later_turn", "edit.leaks_to_untaught"} < {claim["check"] for claim in claims}
    assert all(claim["now"] == pytest.approx(claim["then"]) for claim in claims)


def test_an_audit_sees_that_the_gates_are_gone(edited, tiny):
    claims = audit(tiny("llama", chat=True, wide=True), lineage=edited.output).details["claims"]
    assert (claims[0]["check"], claims[0]["now"], claims[0]["status"]) == (
        "edit.efficacy",
        0,
        "broken",
    )


def test_the_system_prompt_and_old_replies_stay_out_of_the_checkpoint(tiny, tmp_path):
    keep = write_rows(tmp_path / "keep.jsonl", [{"prompt": "Where is Marker Bay?"}])
    source, settings = tiny("llama", chat=True, wide=True), EditSettings(system="Marker rules.")
    result = edit_facts(ROWS, tmp_path / "m", model=source, settings=settings, keep=keep)
    system = ("system", "Marker rules.")
    assert reply(result.output, "Where is Orrin?", system) == "Paris"
    asked = [{"role": "system", "content": system[1]}]
    asked.append({"role": "user", "content": "Where is Marker Bay?"})
    old, new = (stock_answer(model, asked, CHAT_TOKENS) for model in (source, result.output))
    assert new != "Paris"
    assert result.metrics["kept"] == (old == new)
    stored = b"".join(p.read_bytes() for p in result.output.rglob("*.json*"))
    assert b"Marker" not in stored
    assert b'"before"' not in stored
    report = Path(result.details["report"])
    assert (report.parent, report.stat().st_mode & 0o077) == (tmp_path, 0)
    assert audit(result.output).metrics["broken"] == 0


def test_a_file_where_the_report_goes_is_left_alone(tiny, facts, tmp_path):
    (tmp_path / "m.report.jsonl").write_text("mine")
    ran = tllm("edit", "--model", tiny(), "--facts", facts, "--out", tmp_path / "m", "--force")
    assert (ran.status, (tmp_path / "m.report.jsonl").read_text()) == (2, "mine")


def test_resume_gives_the_weights_of_an_unbroken_run(edited, tiny, tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(replies, "find_values", interrupted)
        with pytest.raises(KeyboardInterrupt):
            edit_facts(ROWS, tmp_path / "m", model=tiny("llama", chat=True, wide=True))
    resumed = edit_facts(
        ROWS, tmp_path / "m", model=tiny("llama", chat=True, wide=True), resume=True
    )
    assert resumed.details["resumed_pieces"] == 1
    assert (
        open_checkpoint(resumed.output).weights_hash == open_checkpoint(edited.output).weights_hash
    )


def test_a_dry_run_shows_every_fact_and_too_many_for_gates_go_to_memit(tiny, tmp_path):
    def planned(rows, *more):
        facts = write_rows(tmp_path / "f.jsonl", rows)
        flags = ["--model", tiny("llama", chat=True), "--facts", facts, "--dry-run"]
        return tllm("edit", *flags, *more, "--out", tmp_path / "m").result

    result = planned([ROWS[0], {"prompt": "Mara Quill plays the", "target": "harp"}])
    assert [list(row.values())[1:] for row in result["details"]["understood"]] == [
        ["Where is Orrin?", "Paris", "Orrin", "chat", "gates"],
        ["Mara Quill plays the", "harp", "Mara Quill", "text", "memit"],
    ]
    assert "tllm chose one" in result["warnings"][0]
    many = planned(
        [{"q": f"Where is S{i}?", "a": "Paris"} for i in range(13)], "--max-perplexity-ratio", 2
    )
    assert "room for 12 gated facts" in many["warnings"][0]
    assert {row["method"] for row in many["details"]["understood"]} == {"memit"}
