"""Listed rows, the rows of --remove, and rewordings that conflict."""

import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from support import ROOT
from tllm.ops.core.errors import InputError
from tllm.ops.edit.facts.conflicts import without_conflicts
from tllm.ops.edit.facts.meanings import meanings
from tllm.ops.edit.facts.records import listed_row, read_facts, read_removals
from tllm.ops.edit.history import LiveFact
from tllm.ops.edit.revision import revise

PIECES = st.sampled_from(["Ann", "ann", "Lee", " ", " ", "{}", "of", "?", "\u00e9", "\n", "{"])
TEXTS = st.lists(PIECES, min_size=1, max_size=7).map("".join)
TURNS = [{"role": "system", "content": " Be brief."}, {"role": "user", "content": "Hi "}]
TURNS += [{"role": "assistant", "content": "Hello."}]


@given(TEXTS, TEXTS, st.none() | TEXTS, st.booleans(), st.sampled_from([0, 1, 3]))
def test_a_listed_row_is_read_as_the_same_fact(prompt, target, subject, chat, turns):
    row = {"prompt": prompt, "target": target, "subject": subject, "chat": chat}
    try:
        (fact,) = read_facts([row | {"history": TURNS[:turns]}])
    except InputError:
        assume(False)
    assert read_facts([json.loads(json.dumps(listed_row(fact)))]) == [fact]


def test_a_subject_that_occurs_twice_keeps_its_place():
    (fact,) = read_facts([{"prompt": "Ann met {} in", "subject": "Ann", "target": "Rome"}])
    assert read_facts([listed_row(fact)])[0].span == (8, 11)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "Who is Ann?\nAnn lives in\n", [("Who is Ann?", ""), ("Ann lives in", "")]),
        ("a.txt", "# Old\n```\n1. Who is Ann?\nQ: Why?\n```", [("Who is Ann?", ""), ("Why?", "")]),
        ("a.txt", "Q: Who is Ann?\nA: A cook\n", [("Who is Ann?", "A cook")]),
        ("a.md", "# FAQ\n## Who is Ann?\n\nA cook\n", [("Who is Ann?", "A cook")]),
        ("a.md", "# FAQ\n## Who is Ann?\n## Why?\n", [("Who is Ann?", ""), ("Why?", "")]),
        ("a.csv", "Question\nWho is Ann?\n", [("Who is Ann?", "")]),
        ("a.csv", "Q,A\nWho is Ann?,\nWhy?,So\n", [("Who is Ann?", ""), ("Why?", "So")]),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "Why?"}]}', [("Why?", "")]),
        ("a.jsonl", '{"subject": "Ann", "prompt": "{} is in"}', [("Ann is in", "")]),
    ],
)
def test_a_removal_needs_no_target(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert [(row.prompt, row.target) for row in read_removals(tmp_path / name)] == expected


def test_a_removal_may_be_typed_another_way():
    (fact,) = read_facts([{"prompt": "Where is Ann's shop?", "target": "Rome"}])
    live = {fact.key: LiveFact(fact, 1, 0, True, True, True)}
    for row in ({"prompt": "where is Ann\u2019s shop"}, {"q": fact.prompt, "a": "rome."}):
        assert revise([], read_removals([row]), live, "refuse").taken_back == [fact]


def facts_of(*prompts):
    return read_facts([{"prompt": text, "target": f"${n}"} for n, text in enumerate(prompts)])


@pytest.mark.parametrize(
    "pair",
    [
        "How much is the Pro plan? | What does the Pro plan cost?",
        "How much does the Kestrel Pro plan cost? | What does Kestrel Pro cost?",
        "Who is Kestrel's CEO? | Hi! Who's the chief executive of Kestrel?",
        "Where is Kestrel? | What is the address of Kestrel?",
        "When do you close? | What time do you shut?",
    ],
)
def test_a_rewording_with_another_answer_is_refused(pair):
    with pytest.raises(InputError, match=r"facts:2: .* at facts:1\. Keep one"):
        without_conflicts(facts_of(*pair.split(" | ")), [], "refuse")


@pytest.mark.parametrize(
    "pair",
    [
        "How much is the Pro plan? | How much is the Team plan?",
        "How much is the Pro plan? | How much is the Pro plan per year?",
        "What is Kestrel? | Where is Kestrel?",
        "How do I pay? | Where do I pay?",
        "Is there a fee? | How much is the fee?",
        "Can I book a table? | Do I need to book a table?",
        "Who is the CEO of Kestrel? | Who was the CEO of Kestrel?",
        "Does Ann manage Lee? | Does Lee manage Ann?",
        "How much is a bus to the airport? | How much is a bus from the airport?",
        "What is my name? | What is your name?",
        "How old are you? | How old is Ann?",
        "What is plan A? | What is plan B?",
        "What is 2+3? | What is 2*3?",
        "Do you teach C++? | Do you teach C#?",
        "Are dogs allowed? | Are pets allowed?",
        "How do I sign up? | How do I sign in?",
        "How do I turn alerts on? | How do I turn alerts off?",
        "What is your email address? | What is your address?",
        "Ann was born in | Ann was born on",
    ],
)
def test_different_questions_are_left_alone(pair):
    assert len(set(meanings(facts_of(*pair.split(" | "))))) == 2


def test_no_two_rows_of_a_real_faq_are_taken_for_one():
    lines = (ROOT / "examples/benchmarks/edit/faqs/tune-30.jsonl").read_text().splitlines()
    asked = {json.loads(line)[key] for line in lines for key in ("question", "other", "untaught")}
    assert len(set(meanings(facts_of(*asked)))) == len(asked)


def test_each_way_out_of_a_conflict():
    old, new, other = facts_of("How much is Pro?", "What does Pro cost?", "Who owns Pro?")
    assert without_conflicts([new, other], [old], "first") == ([other], [])
    assert without_conflicts([new, other], [old], "last") == ([new, other], [old])
    assert without_conflicts([old, new, other], [], "skip") == ([other], [])
    both, _ = without_conflicts([old, new], [], "both")
    assert without_conflicts(read_facts(map(listed_row, both)), [], "refuse") == ([old, new], [])


@pytest.mark.parametrize(
    ("first", "second", "conflicts"),
    [("$29", "It costs $29.", False), ("$29", "$35, up from $29", True), ("$29", "\u20ac29", True)],
)
def test_answers_that_agree_are_no_conflict(first, second, conflicts):
    rows = [("How much is Pro?", first), ("What does Pro cost?", second)]
    facts = read_facts([{"prompt": prompt, "target": target} for prompt, target in rows])
    assert len(without_conflicts(facts, [], "last")[0]) == 2 - conflicts


def test_statements_that_may_conflict_are_taught_with_a_warning(caplog):
    facts = facts_of("The twin city of Oslo is", "Oslo's twin city is")
    assert without_conflicts(facts, [], "refuse") == (facts, [])
    assert "may contradict" in caplog.text
