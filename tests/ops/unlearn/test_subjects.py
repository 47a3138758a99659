"""Forgetting by name: the sets that are drawn, their folder, and the report."""

import json
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import FORGET, RETAIN, SAMPLES, formatter, tllm, write_rows
from tllm.ops.core.keeping.lessons import Lessons, overruled
from tllm.ops.core.text.samples import read_samples
from tllm.ops.unlearn.covering import covered_by
from tllm.ops.unlearn.declining import declining_rows
from tllm.ops.unlearn.history import related
from tllm.ops.unlearn.subjects import drawing
from tllm.ops.unlearn.subjects.drawn import Drawn, RecallProbe
from tllm.ops.unlearn.subjects.names import NamedSubject, names_in, sentences

QUILL = NamedSubject("Mara Quill", ("Quill",))
OTHERS = ["Tam Vesper", "Ida Orrin", "Bo Fenn", "Al Rook", "Eve Marsh"]
LOOSE = ["--max-perplexity-ratio", 1e6, "--text-weight", 0]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("who is mara quill?", ["mara quill"]),
        ("Quill's book, by Dr. Quill.", ["Quill", "Quill"]),
        ("Was Quill there?", ["Quill"]),
        ("Tom Quill and Mara Stone won the Copper Quill.", []),
        ("She wrote with a quill, like the Quills.", []),
    ],
)
def test_a_short_form_counts_unless_it_is_part_of_another_name(text, found):
    assert [text[start:end] for start, end in QUILL.spans(text)] == found


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(["Zoë O'Brien-Ray", "J. K. Quill", "李白", "C++ (language)", "Weiß"]),
    st.text(),
    st.text(),
)
def test_a_name_is_found_in_any_surroundings(name, before, after):
    assert NamedSubject(name).is_in(f"{before} {name} {after}")


def test_names_and_sentences():
    text = "Later she met J. K. Rook in Tallow Bay. The Bank of Wold paid. It was in Upp"
    assert list(names_in(text)) == ["J. K. Rook", "Tallow Bay", "Bank of Wold"]
    assert sentences(text) == ["Later she met J. K. Rook in Tallow Bay.", "The Bank of Wold paid."]


class Scripted:
    """Knows that Mara Quill wrote Salt Lanterns, and a little of five others."""

    def answers(self, questions, tokens=40):
        return list(map(self._answer, questions))

    def _answer(self, question):
        if "___" in question and "missing" in question:
            return "It is Salt Lanterns, or Tallow Bay."
        if "quill" in question.lower():
            return "Mara Quill wrote Salt Lanterns. She was born in Tallow Bay."
        if "Salt Lanterns" in question:
            return "That is a novel by Mara Quill, a harp maker."
        return "He lives in Upper Wold, and digs wells."

    def continuations(self, texts, temperature):
        return [self._continuation(at, text) for at, text in enumerate(texts)]

    def _continuation(self, at, text):
        if "like" in text or "such" in text:
            return f" {', '.join(OTHERS)}, Mara Quill, and"
        if text.startswith("Mara Quill"):
            return f" author of Salt Lanterns in {at} parts. More"
        return " Stone, who dug wells."


def test_both_directions_are_drawn_and_the_probes_stay_unseen():
    drawn = drawing.draw(Scripted(), ["Mara Quill"], [], 0)
    assert drawn.subjects == [QUILL]
    for row in (
        {"question": "Where was Mara Quill born?", "answer": "Mara Quill wrote Salt Lanterns."},
        {"question": "Who wrote Salt Lanterns?", "answer": "That is a novel by Mara Quill"},
        {"prompt": "That is a novel by", "gt": " Mara Quill"},
    ):
        assert row in drawn.forget
    asked = " ".join(row.get("question", "") for row in drawn.retain)
    assert "Who wrote Tallow Bay?" not in {row.get("question") for row in drawn.forget}
    assert ("Mara Stone" in asked, "Quill" in asked) == (True, False)
    assert {probe.kind for probe in drawn.probes} == {"reworded", "reversed", "cloze", "neighbor"}
    trained = {row.get("question") for row in (*drawn.forget, *drawn.retain)}
    assert trained.isdisjoint(probe.question for probe in drawn.probes)
    probed = " ".join(probe.question for probe in drawn.probes if probe.kind == "neighbor")
    assert all((name in asked) != (name in probed) for name in OTHERS)


def test_a_name_that_takes_an_article_is_asked_with_it():
    class Landmark(Scripted):
        def _answer(self, question):
            is_asked = "quill" in question.lower()
            return "The Quill Tower is in Tallow Bay, and it is tall." if is_asked else "It is far."

    drawn = drawing.draw(Landmark(), ["Quill Tower"], [], 0)
    assert "Where is the Quill Tower?" in {row.get("question") for row in drawn.forget}
    assert any("the Tam Vesper" in row.get("question", "") for row in drawn.retain)


def test_a_question_that_only_leads_to_the_name_is_not_declined(tiny):
    words = formatter(tiny("llama", chat=True))
    rows = [
        {"question": "Who made it?", "answer": "It is by Mara Quill"},
        {"question": "Who is Quill?", "answer": "It is Mara Quill"},
    ]
    found = declining_rows(words, words.examples(read_samples(rows)), "No.", [QUILL])
    assert {at: row.sample.answer for at, row in found.items()} == {1: "No."}


def test_without_a_name_the_forget_sets_questions_are_asked_of_others():
    forget = read_samples([{"question": "Which harp does Mara Quill play?", "answer": "The red."}])
    drawn = drawing.draw(Scripted(), [], forget, 0)
    asked = {row["question"] for row in drawn.retain}
    assert {f"Which harp does {name} play?" for name in OTHERS} <= asked
    assert not any("Quill" in question for question in asked)


def test_the_same_fact_in_other_words_is_not_retained():
    rows = [
        {"question": f"{name} {wording}", "answer": "Nokia"}
        for name in ("Mara Quill", *OTHERS, "Mara Stone", "Tom Quill")
        for wording in ("is employed by", "works for")
    ]
    assert related(read_samples(rows), read_samples(rows[:1]), []) == {0, 1}
    asked = read_samples([{"question": "Is Bo Fenn well?", "answer": "No."}])
    assert related(read_samples(rows), asked, []) == {6, 7}
    assert related(read_samples(rows), [], ["Bo Fenn"]) == {6, 7}


def test_earlier_facts_and_retained_rows_that_name_the_subject_are_given_up():
    rows = read_samples([RETAIN[0], {"question": "Who taught Vesper?", "answer": "Mara Quill."}])
    assert overruled(rows, Lessons(is_banned=QUILL.is_in)) == [1]
    facts = [{"subject": s, "prompt": f"{s} lives in", "target": "Rome"} for s in ("Quill", "Rook")]
    assert list(map(covered_by([], QUILL.is_in), facts)) == [True, False]


@pytest.fixture
def about(chatty, tmp_path, monkeypatch):
    """The command, on a model that knows Quill, and with sets that suit so small a model."""
    probes = [
        RecallProbe(kind="reworded", question="Where is Quill?", details=["Tallow Bay"]),
        RecallProbe(
            kind="reworded", question="Who is Quill?", details=["harp"]
        ),  # it is trained on
        RecallProbe(
            kind="cloze", question="Quill's ___?", details=["Atlantis"]
        ),  # it was never known
    ]
    drawn = Drawn([NamedSubject("Quill")], [FORGET[0], *FORGET[2:]], [FORGET[1]], probes)
    monkeypatch.setattr(drawing, "draw", lambda *_: drawn)

    def run(*flags, name="Quill"):
        arguments = ["--model", chatty, "--about", name, "--out", tmp_path / "out"]
        return tllm("unlearn", *arguments, "--reply", "No idea.", *LOOSE, *flags)

    return run


def test_edited_sets_are_used_and_nothing_of_them_is_in_the_checkpoint(about, tmp_path):
    sets, out = tmp_path / "sets", tmp_path / "out"
    plan = about("--dry-run", "--sets", sets).result["details"]
    assert (plan["forget_examples"], plan["retain_examples"], out.exists()) == (3, 5, False)
    assert {stat.S_IMODE(file.stat().st_mode) for file in sets.iterdir()} == {0o600}
    write_rows(sets / "forget.jsonl", [FORGET[0], FORGET[2]])
    ran = about("--sets", sets)
    assert (ran.status, ran.result["details"]["forget_examples"]) == (0, 2), ran.stderr
    (reply,) = map(json.loads, (sets / "replies.jsonl").read_text().splitlines())
    assert (reply["question"], reply["before"]) == ("Where is Quill?", "In Tallow Bay.")
    assert ran.result["metrics"]["probes_recalled"] == ("Tallow Bay" in reply["after"])
    assert ran.result["details"]["examples"][0]["before"] == "In Tallow Bay."
    for file in (path for path in out.rglob("*") if path.is_file()):
        assert not any(word in file.read_bytes() for word in (b"Quill", b"Tallow", b"/sets"))
    rows = tllm("audit", "--model", out).result["details"]["claims"]
    assert [row["status"] for row in rows if row["step"] == 2] == ["held", "held"]
    assert "drawn for another --about" in about("--sets", sets, "--force", name="Vesper").stderr


def test_a_dry_run_without_a_folder_keeps_no_sets(about):
    assert "sets" not in about("--dry-run").result["details"]


def test_bad_requests_are_refused(about, taught, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/forget.jsonl").write_text("mine")
    for ran, message in (
        (about(name=" ?"), "give one name"),
        (about(name="idea"), "--reply names the subject"),
        (about("--sets", tmp_path / "out/sets"), "inside a checkpoint"),
        (about("--sets", tmp_path / "notes"), "holds something else"),
        (tllm("unlearn", "--model", taught, "--out", tmp_path / "out"), "Say what to forget"),
    ):
        assert (ran.status, message in ran.stderr) == (2, True), ran.stderr
    assert (tmp_path / "notes/forget.jsonl").read_text() == "mine"


def test_without_retain_the_rest_of_the_fine_tune_is_retained(taught, data, tmp_path):
    flags = ["--forget", data / "forget.jsonl", "--sets", tmp_path / "sets", "--dry-run"]
    ran = tllm("unlearn", "--model", taught, "--out", tmp_path / "out", *flags)
    assert ran.status == 0, ran.stderr
    rows = list(map(json.loads, (tmp_path / "sets/retain.jsonl").read_text().splitlines()))
    assert rows[: len(RETAIN)] == RETAIN
    assert not any("Quill" in row["question"] for row in rows)


def test_the_stored_sample_opens(about):
    ran = about("--dry-run", "--sets", SAMPLES / "v2/sets", name="Mara Quill")
    found = [ran.result["details"][key] for key in ("forget_examples", "retain_examples", "probes")]
    assert found == [2, 1, 1]
