"""Gates in added blocks, checked through stock transformers."""

import pytest
import torch
from transformers import AutoTokenizer

from support import stock, stock_answer, weights
from tllm.ops.audit import audit, diff, inspect_checkpoint
from tllm.ops.edit import EditSettings, edit_facts
from tllm.ops.edit.gates import replies, router

FAQ = {"Where is Orrin?": "Paris", "What does Quill play?": "harp"}
ROWS = [{"question": question, "answer": answer} for question, answer in FAQ.items()]
BLOCKS = [1, 2, 5, 7]  # two after layer 0, and one after each of layers 2 and 3


def said(folder):
    return {q: stock_answer(folder, [{"role": "user", "content": q}]) for q in FAQ}


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("llama", chat=True, wide=True)


@pytest.fixture(scope="module")
def grown(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("grown") / "m"
    return edit_facts(ROWS, out, model=source, settings=EditSettings(grow=True))


def test_the_replies_are_in_new_blocks_alone(grown, source):
    assert said(grown.output) == FAQ
    assert inspect_checkpoint(grown.output).details["added_blocks"] == {"gates": BLOCKS}
    sizes = [sum(t.numel() for t in weights(f).values()) for f in (source, grown.output)]
    assert grown.details["added_parameters"] == pytest.approx(sizes[1] / sizes[0] - 1)
    for one, other, kind in ((source, grown.output, "added"), (grown.output, source, "removed")):
        found = diff(one, other)
        assert found.metrics["changed"] == 0
        assert sorted({int(name.split(".")[2]) for name in found.details[kind]}) == BLOCKS


def test_with_no_gate_open_the_hidden_units_are_undone(grown, source):
    chat = [{"role": "user", "content": "Where is Marker Bay?"}]
    tokens = AutoTokenizer.from_pretrained(source).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        states = stock(grown.output)(**tokens, output_hidden_states=True).hidden_states
    written, left = ((states[n] - states[1])[0, -1].norm() for n in (2, 3))
    assert left < 0.05 * written


def test_statements_join_the_questions(grown, tmp_path):
    fact = {"subject": "Tam Vesper", "prompt": "Tam Vesper comes from", "target": "Rome"}
    both = edit_facts([fact], tmp_path / "m", model=grown.output, settings=EditSettings(grow=True))
    assert said(both.output) == FAQ
    assert stock_answer(both.output, fact["prompt"]).startswith(" Rome")


def test_a_new_answer_fits_only_its_own_reply(grown, tmp_path, monkeypatch):
    fitted, find_values = [], replies.find_values
    monkeypatch.setattr(router, "train_router", None)
    monkeypatch.setattr(replies, "find_values", lambda *a: fitted.extend(a[2]) or find_values(*a))
    second = edit_facts([ROWS[0] | {"answer": "7"}], tmp_path / "m", model=grown.output)
    assert said(second.output) == FAQ | {ROWS[0]["question"]: "7"}
    assert (len(fitted), second.details["added_blocks"]) == (1, {"gates": BLOCKS})
    assert audit(second.output).metrics["broken"] == 0


def test_removing_every_question_leaves_the_sources_logits(grown, source, tmp_path):
    one = edit_facts(None, tmp_path / "one", model=grown.output, remove=ROWS[:1])
    assert [said(one.output)[question] == answer for question, answer in FAQ.items()] == [0, 1]
    none = edit_facts(None, tmp_path / "none", model=one.output, remove=ROWS[1:])
    tokens = torch.arange(40)[None]
    assert stock(none.output)(tokens).logits.equal(stock(source)(tokens).logits)
