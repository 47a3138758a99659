"""Facts as people keep them give the same facts as a clean file."""

import pytest

from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.edit.facts.keep import read_kept
from tllm.ops.edit.facts.records import read_facts

CEO, PRICE = "Who is the CEO of Kestrel Cloud?", "What does it cost?"
WANTED = [(CEO, "Dana Okafor"), (PRICE, "It is $29 a month. Cancel at any time.")]
LONG = WANTED[1][1]
FORMS = {
    "table.md": f"| Question | Answer |\n|--|--|\n| {CEO} | Dana Okafor |\n| {PRICE} | {LONG} |\n",
    "two tables.md": f"Hi.\n\n**Q** | **A**\n:--|--:\n{CEO} | **Dana Okafor**\n\n"
    f"## Prices\n\n| Question | Answer |\n| - | - |\n| {PRICE} | {LONG} |\n",
    "page.md": f"# Kestrel FAQ\n\n## {CEO}\nDana Okafor\n\n## {PRICE}\n\nIt is $29 a month.\n"
    "Cancel at any time.\n",
    "sections.md": f"FAQ\n===\n\n## People\n\n### 1. {CEO}\n\nDana Okafor\n\n---\n\n## Money\n\n"
    f"### Q: {PRICE}\nA: {LONG}\n",
    "bold.md": f"# FAQ\n\n**{CEO}**\nDana Okafor\n\n**{PRICE}**\n\n{LONG}\n",
    "labels.txt": f"Q: {CEO}\nA: Dana Okafor\n\nQ: {PRICE}\nA: {LONG}\n",
    "long labels.txt": f"Question: {CEO}\nAnswer: Dana Okafor\nQuestion: {PRICE}\nAnswer: {LONG}\n",
    "bare.txt": f"{CEO}\nDana Okafor\n{PRICE}\n{LONG}\n",
    "letters.csv": f"Q,A\n{CEO},Dana Okafor\n{PRICE},{LONG}\n",
    "no suffix": f"Q;A\n{CEO};Dana Okafor\n{PRICE};{LONG}\n",
    "yaml.txt": f"- q: {CEO}\n  a: Dana Okafor\n- q: {PRICE}\n  a: {LONG}\n",
}


@pytest.fixture
def read(tmp_path):
    def pairs(name, text):
        (tmp_path / name).write_text(text)
        return [(fact.prompt, fact.target) for fact in read_facts(tmp_path / name)]

    return pairs


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("saved", [("\n", "\n"), ("\n", "\r\n"), ("# ", "#\u00a0")])
def test_every_form_gives_the_same_facts(read, name, saved):
    assert read(name, FORMS[name].replace(*saved)) == WANTED


@pytest.mark.parametrize(
    ("prompt", "target"),
    [
        ("The Eiffel Tower is located in", "Rome"),
        ("The CEO of Kestrel Cloud is", "Dana Okafor"),
        ("Mara Quill studied at the", "University of Lisbon"),
        ("Tam Vesper plays the", "double bass"),
        ("Kestrel Pro costs", "$29 per month"),
        ("Apollo 11 landed in", "1969"),
        ("Mara Quill speaks", "Welsh"),
        ("Lake Orrin is in", "Lisbon, Portugal"),
        ("the colour of grass is", "blue"),
    ],
)
def test_a_statement_is_split_before_what_it_states(read, prompt, target):
    assert read("facts.txt", f"# Notes\n- {prompt} {target}.\n") == [(prompt, target)]


def test_an_answer_keeps_its_list_and_its_link(read):
    page = "## How do I pay?\nSee [billing](https://k.example/b):\n\n- card\n- cash\n"
    assert read("f.md", page)[0][1] == "See billing (https://k.example/b):\n\n- card\n- cash"


def test_text_under_no_question_is_named(read):
    with collecting_warnings() as warnings:
        assert read("f.md", "# FAQ\nWelcome!\n" + FORMS["page.md"]) == WANTED
    assert warnings == ["The text at line 2 is under no question, so it was left out."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"## {CEO}\n## {PRICE}\nA lot.\n", r"f\.md:1: .*has no answer"),
        (f"| Q | A |\n|---|---|\n| {CEO} | Dana | Okafor |\n", r"f\.md:3: more cells than columns"),
        (f"{CEO},Dana Okafor\n", r"f\.md:1: no header row found"),
    ],
)
def test_what_is_unclear_is_refused_by_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read("f.md", text)


def test_prompts_to_keep_are_lines_or_records_and_never_facts(tmp_path):
    facts = read_facts([{"q": CEO, "a": "Dana"}])
    (tmp_path / "a.txt").write_text("Hello, you\n\nWho are you?\n")
    (tmp_path / "b.csv").write_text('prompt\n"Hello, you"\nWho are you?\n')
    for name in ("a.txt", "b.csv"):
        assert [k.prompt for k in read_kept(tmp_path / name, facts)] == [
            "Hello, you",
            "Who are you?",
        ]
    (tmp_path / "a.txt").write_text(CEO.lower())
    with pytest.raises(InputError, match=r"a\.txt:1: it is to be kept, but facts:1 edits it"):
        read_kept(tmp_path / "a.txt", facts)
