"""No column is dropped in silence, and none is misread."""

import json

import pytest

from support import tllm, write_rows
from tllm.ops.align.preferences.reading import read_rankings
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.text.samples import read_samples
from tllm.ops.dp_tune.data import read_units
from tllm.ops.edit.facts.records import read_facts
from tllm.ops.eval.choices import read_questions
from tllm.ops.market.scores import read_scores
from tllm.ops.steer.reason.questions import read_questions as reason_questions

ROW = {"prompt": "Where?", "response": "Paris"}
TURNS = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Paris"}]
FACT = {"prompt": "Orrin lies in", "subject": "Orrin"}


@pytest.fixture
def table(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_text(text)
        return tmp_path / "table.csv"

    return write


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (ROW | {"answer": "Rome"}, "answer"),
        (ROW | {"Corrected answer": "Rome"}, "corrected_answer"),
        (ROW | {"question": "When?"}, "question"),
        ({"text": "Paris", "label": "city"}, "label"),
        ({"text": "Paris", "system": "Be brief."}, "system"),
        ({"text": "Paris", "prompt": "Where?"}, "prompt"),
        ({"system": "A", "messages": [{"role": "system", "content": "B"}, *TURNS]}, "system"),
    ],
)
def test_an_unused_field_that_could_matter_is_refused(row, name):
    with pytest.raises(InputError, match=rf"data:1: '{name}'.*--column ROLE=NAME.*--ignore-column"):
        read_samples([row])
    with reading(ReadOptions(ignored=(name,))), collecting_warnings() as warnings:
        assert (read_samples([row])[0].answer, warnings) == ("Paris", [])


def test_any_other_is_named_unless_it_only_repeats_the_row():
    turns = [TURNS[0] | {"lang": "en"}, TURNS[1]]
    with collecting_warnings() as warnings:
        read_samples([{"messages": turns, "source": "web", "prompt": "Where?", "notes": ""}])
    assert [warning.partition(". ")[0] for warning in warnings] == [
        "data: not used: 'source', 'messages.lang'"
    ]


def test_columns_get_roles_and_audit_reads_them_so_again(tiny, table, tmp_path):
    file = table("Frage,answer,Better\nWhere?,Paris,Rome\n")
    flags = [
        "--column",
        "prompt=frage",
        "--column",
        "response=Better",
        "--data",
        file,
        "--steps",
        1,
    ]
    sft = ["align", "sft", "--model", tiny(), *flags, "--out", tmp_path / "m"]
    planned = tllm(*sft, "--dry-run").result
    assert planned["details"]["preview"] == [{"where": f"{file}:2", "seen": "Where?⟦ Rome</s>⟧"}]
    assert tllm(*sft).result["warnings"] == []
    assert tllm("audit", "--model", tmp_path / "m").status == 0
    assert "no such role" in tllm(*sft, "--column", "sytem=answer").stderr


def test_dp_tune_never_guesses_its_task(tiny, table, tmp_path):
    lines = "".join(f"Card {n},{('pin', 'card')[n % 2]}\n" for n in range(20))
    flags = ["--model", tiny(), "--epsilon", 1, "--epochs", 1, "--out", tmp_path / "m", "--data"]

    def task(*more):
        ran = tllm("dp-tune", "--dry-run", *flags, *more)
        return ran.stderr if ran.status else ran.result["details"]["plan"]["task"]

    file = table(f"text,category\n{lines}")
    assert "'category' would not be used" in task(file)
    assert task(file, "--column", "label=category") == "classifier"
    assert task(file, "--ignore-column", "category") == "causal"
    both = write_rows(tmp_path / "b.jsonl", [ROW | {"label": n > 0} for n in range(20)])
    assert "--task causal or --task classifier" in task(both)
    assert task(both, "--task", "causal") == "causal"


@pytest.mark.parametrize(("first", "second"), [("1", "1.0"), ("Spam", "spam"), ("spam", "spam.")])
def test_one_class_is_not_taken_for_two(table, first, second):
    with pytest.raises(InputError, match=rf":3: '{second}' is written '{first}' at .*:2"):
        read_units(table(f"text,label\na,{first}\nb,{second}\nc,0\n"))


@pytest.mark.parametrize("corner", ["", "Unnamed: 0", "index", "id"])
@pytest.mark.parametrize("label", ["model", "system"])
def test_an_index_is_no_data(table, corner, label):
    found = read_scores(table(f"{corner},{label},a,b\n0,x,0.9,0.4\n1,y,0.3,0.8\n"), [])
    assert (found.models, found.types) == (["x", "y"], ["a", "b"])


def test_a_comma_before_three_digits_needs_a_flag(table):
    file = table('model,a\nx,"1,287"\ny,987\nz,"1,050.5"\n')
    with pytest.raises(InputError, match=r":2: 'a': the comma in 1,287 is ambiguous.*--decimal"):
        read_scores(file, [])
    with reading(ReadOptions(decimal="point")):
        assert read_scores(file, []).values == [[1287], [987], [1050.5]]
    file = table("model;a\nx;1.287\ny;0,5\n")
    with pytest.raises(InputError, match=r"the point in 1\.287 is ambiguous"):
        read_scores(file, [])
    with reading(ReadOptions(decimal="comma")):
        assert read_scores(file, []).values == [[1287], [0.5]]


def test_a_numeric_answer_is_read_as_a_spreadsheet_wrote_it(table):
    file = table("question;answer\na;1 287\nb;1.287e+03\nc;1,287\nd;2,5\n")
    assert [q.expected for q in reason_questions(file)] == ["1287", "1287", "1287", "2.5"]


def test_a_ranking_may_have_ties(table):
    tied, strict = read_rankings(table("ranking\nbrief > formal = warm\nwarm > brief > formal\n"))
    assert (tied.items, tied.levels, strict.levels) == (
        ("brief", "formal", "warm"),
        (0, 1, 1),
        None,
    )


def test_an_answer_is_a_place_or_a_text_and_never_a_guess():
    def answers(*rows):
        return [question.choices[question.answer] for question in read_questions(rows)]

    both = {"question": "1 + 1?", "choices": ["1", "2", "3", "4"], "answer": "2"}
    with pytest.raises(InputError, match=r"ambiguous.*answer_text=answer"):
        answers(both)
    for role, wanted in (("answer_text", "2"), ("answer_index", "3")):
        with reading(ReadOptions(columns={role: "answer"})):
            assert answers(both) == [wanted]
    assert answers(both | {"answer": 2}) == ["3"]
    assert answers(both, both | {"choices": ["x", "y"], "answer": "y"}) == ["2", "y"]
    arc = {"text": ["blue", "red"], "label": ["1", "2"]}
    for choices in (arc, json.dumps(arc)):
        assert answers({"question": "Sky?", "choices": choices, "answerKey": "1"}) == ["blue"]


@pytest.mark.parametrize(
    "fields",
    [
        {"target": "Paris", "target_new": "Rome"},
        {"answer": "Paris", "new_answer": "Rome"},
        {"target_old": "Paris", "target_new": ["Rome", "Roma"]},
    ],
)
def test_the_new_target_is_taught(fields):
    assert read_facts([FACT | fields])[0].target == "Rome"


def test_benchmarks_of_facts_are_read_whole(table):
    row = FACT | {"target_new": "Rome", "rephrase_prompt": "Towns\nOrrin is in"}
    (fact,) = read_facts([row | {"locality": [{"prompt": "Wold lies in", "answer": "Lyon"}]}])
    assert (fact.paraphrases, fact.neighbors) == (("Towns\nOrrin is in",), ("Wold lies in",))
    rewrites = [
        {"prompt": "{} lies in", "subject": s, "target_new": {"str": s[::-1]}} for s in "AB"
    ]
    facts = read_facts([{"answer": "x", "new_answer": "y", "requested_rewrite": rewrites}])
    assert [(f.prompt, f.target) for f in facts] == [("A lies in", "A"), ("B lies in", "B")]
    (fact,) = read_facts(table("prompt,target,neighbor\nOrrin lies in,Rome,Wold is|Fenn is\n"))
    assert fact.neighbors == ("Wold is", "Fenn is")
