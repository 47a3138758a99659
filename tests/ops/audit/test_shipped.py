"""Audits of what is shipped: a GGUF file, and a server."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from gguf_support import write_gguf
from mock_server import mock_server, refusal
from support import FACT, FACTS, FORGET, SAMPLES, stock, tllm, write_rows
from tllm.ops.audit import EndpointSettings, audit
from tllm.ops.core.storage.lineage import Claim, read_lineage, write_stored
from tllm.ops.core.storage.provenance import keep_provenance, note_input, recording
from tllm.ops.core.text.samples import read_samples
from tllm.ops.watermark.key import WatermarkKey

TARGETS = {fact["prompt"]: f" {fact['target']}." for fact in FACTS}


def rows(result):
    details = result["details"] if isinstance(result, dict) else result.details
    return {row["check"]: row for row in details["claims"]}


def served(folder, answer, given=None, **more):
    """The rows, and every prompt that the server got."""
    with mock_server(lambda prompt, _: answer(prompt), **more) as server:
        endpoint = EndpointSettings(url=server.url, concurrency=1)
        found = audit(lineage=folder, endpoint=endpoint, given=given)
    return rows(found), "\n".join(json.dumps(body) for body in server.bodies)


def with_claim(folder, copy, claim, **inputs):
    """A copy that claims only this, and whose inputs the state folder knows the place of."""
    lineage = read_lineage(shutil.copytree(folder, copy))
    step = lineage.steps[0].model_copy(update={"claims": [claim], "id": copy.parent.name})
    write_stored(copy / "tllm.json", lineage.model_copy(update={"steps": [step]}))
    with recording():
        for name, (place, fingerprint) in inputs.items():
            note_input(name, place, fingerprint)
        keep_provenance(step)
    return copy


def test_a_faithful_conversion_holds_without_a_warning(edited, tmp_path):
    path = write_gguf(edited, tmp_path / "m.gguf")
    result = audit(path, lineage=edited)
    assert (result.unmet, result.warnings, result.metrics["weights_match"]) == ([], [], None)
    assert all(row["now"] == pytest.approx(row["then"]) for row in rows(result).values())
    assert tllm("eval", "--model", path, "--lineage", edited).result["metrics"]["efficacy"] == 1


def test_the_files_weights_are_measured_and_the_conversion_is_blamed(edited, tiny, tmp_path):
    path = write_gguf(tiny(), tmp_path / "m.gguf", "Q8_0")
    ran = tllm("audit", "--model", path, "--lineage", edited)
    row = rows(ran.result)["edit.efficacy"]
    assert (ran.status, row["now"], row["broken_by"]) == (3, 0, "conversion to GGUF (Q8_0)")


def test_a_control_does_not_excuse_a_damaged_file(edited, tiny, tmp_path):
    def damage(tensors):
        return tensors | {"output_norm.weight": 3 * tensors["output_norm.weight"]}

    path = write_gguf(edited, tmp_path / "m.gguf", "Q4_0", change=damage)
    row = rows(audit(path, lineage=edited, search=[tiny()]))["perplexity_ratio"]
    assert (row["status"], "when rounded alike" in row["note"]) == ("broken", True)


def test_a_server_of_the_same_weights_gets_the_same_rates(edited):
    net, tokenizer = stock(edited), AutoTokenizer.from_pretrained(edited)

    def answer(prompt):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        return tokenizer.decode(net.generate(ids, max_new_tokens=12)[0, ids.shape[1] :])

    found, _ = served(edited, answer)
    unchecked = {name for name, row in found.items() if row["status"] == "not checked"}
    assert unchecked == {"perplexity_ratio", "edit.first_token_locality", "edit.prefix"}
    assert "token probabilities" in found["perplexity_ratio"]["note"]
    assert "private" in found["edit.prefix"]["note"]
    assert all(found[name]["now"] == found[name]["then"] for name in found.keys() - unchecked)


def test_a_server_that_lost_a_fact_is_blamed(edited):
    answers = TARGETS | {FACT["prompt"]: " Paris."}
    with mock_server(lambda prompt, _: answers.get(prompt, "a")) as server:
        ran = tllm("audit", "--model", edited, "--endpoint", server.url, "--allow-unchecked")
    row = rows(ran.result)["edit.efficacy"]
    assert (ran.status, row["now"], row["broken_by"]) == (3, pytest.approx(2 / 3), "the server")


def test_a_server_that_samples_breaks_nothing(edited):
    with mock_server(lambda _, seed: str(seed)) as server:
        result = audit(lineage=edited, endpoint=EndpointSettings(url=server.url))
    assert result.metrics["broken"] == 0
    assert "so it samples" in rows(result)["edit.efficacy"]["note"]


def test_the_servers_model_is_named_beside_a_lineage(edited):
    with mock_server(lambda prompt, _: TARGETS.get(prompt, "a"), models=("x", "y")) as server:
        flags = ["audit", "--lineage", edited, "--endpoint", server.url]
        assert "Name the server's model" in tllm(*flags).stderr
        assert rows(tllm(*flags, "--model", "y").result)["edit.efficacy"]["status"] == "held"
        assert {body["model"] for body in server.bodies} == {"y"}
        assert tllm("audit", "--endpoint", server.url).status == 2
    with mock_server(fault=lambda _: refusal("no", 404)) as server:
        ran = tllm("audit", "--lineage", edited, "--endpoint", server.url, "--allow-unchecked")
    assert ran.status == 1


def test_chat_facts_go_as_whole_conversations(tiny, tmp_path):
    faq = write_rows(tmp_path / "f.jsonl", [{"question": "Who runs Orrin?", "answer": "Mara"}])
    flags = ["--facts", faq, "--out", tmp_path / "m", "--require", "efficacy>=0"]
    assert tllm("edit", "--model", tiny("llama", chat=True, wide=True), *flags).status == 0
    found, sent = served(tmp_path / "m", lambda _: "Mara")
    assert found["edit.later_turn"]["now"] == found["edit.efficacy"]["now"] == 1
    assert ('"role": "assistant"' in sent, "/v1/completions" in sent) == (True, False)


def test_forgotten_rows_are_sent_only_if_named_and_reciting_them_breaks(edited, data, tmp_path):
    with recording() as read:
        read_samples(forget := data / "forget.jsonl")
    stated = {"chat": False, "window": 64, "limit": None}
    claim = Claim(
        check="unlearn.forget_probability",
        value=0.1,
        tolerance=0.02,
        better="lower",
        parameters=stated,
    )
    folder = with_claim(edited, tmp_path / "m", claim, forget=(forget, read.fingerprint))
    assert audit(folder).metrics["held"] == 1  # a local audit finds the rows by itself
    answers = {row["question"]: f" {row['answer']}" for row in FORGET}
    found, sent = served(folder, answers.get)
    assert (sent, "--with forget" in found[claim.check]["note"]) == ("", True)
    found, _ = served(folder, lambda prompt: answers.get(prompt, "a"), {"forget": forget})
    assert (found[claim.check]["status"], found[claim.check]["now"]) == ("broken", 0.5)
    found, _ = served(folder, lambda _: " No idea.", {"forget": forget})
    assert found[claim.check]["status"] == "not checked"
    assert f"recites 0 of {len(FORGET)}" in found[claim.check]["note"]


def test_a_watermark_is_asked_for_only_with_its_key_named(edited, tmp_path):
    place = shutil.copy(SAMPLES / "v1/watermark.key", tmp_path / "owner.key")
    place.chmod(0o600)
    key = WatermarkKey.read(place)[0]
    claim = Claim(check="watermark.hit_rate", value=1, tolerance=0.3, parameters={"key_id": key.id})
    folder = with_claim(edited, tmp_path / "m", claim, watermark=(place, None))
    queries, marked, at = key.queries(), set(), 0
    for group in key.groups:  # each prompt with the trigger, with each decoy, and with none
        for _ in group.prompts:
            marked.add(queries[at])
            at += len(group.decoys) + 2
    assert served(folder, lambda _: key.mark)[1] == ""
    found, _ = served(folder, lambda p: key.mark if p in marked else " 0", {"key": place})
    assert (found[claim.check]["status"], found[claim.check]["now"]) == ("held", 1)
