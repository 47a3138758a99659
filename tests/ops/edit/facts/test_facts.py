import pytest

from support import FACT, FACTS, make_tokenizer, write_rows
from tllm.ops.core.data.grids import Cells
from tllm.ops.core.errors import InputError
from tllm.ops.core.progress import collecting_warnings
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import read_facts

PROMPT, OTHER, NEAR = FACT["prompt"], "The Eiffel Tower stands in", "The Louvre is in"
LAYOUTS = {
    "flat": FACT | {"paraphrases": [OTHER], "neighbors": [NEAR]},
    "table cells": Cells(FACT | {"paraphrases": f'["{OTHER}"]', "neighbors": f"{NEAR} | "}),
    "CounterFact": {
        "requested_rewrite": {
            "prompt": "The {} is located in",
            "subject": "Eiffel Tower",
            "target_new": {"str": "Rome"},
            "target_true": {"str": "Paris"},
        },
        "paraphrase_prompts": [OTHER],
        "neighborhood_prompts": [NEAR],
    },
    "ZsRE": {
        "subject": "Eiffel Tower",
        "src": PROMPT,
        "answers": ["Rome", "Roma"],
        "alt": "Oslo",
        "rephrase": OTHER,
        "loc": f"nq question: {NEAR}",
    },
    "EasyEdit": {
        "subject": "Eiffel Tower",
        "prompt": PROMPT,
        "target_new": "Rome",
        "ground_truth": "Paris",
        "rephrase_prompt": OTHER,
        "locality": {"neighborhood": [{"prompt": NEAR, "ground_truth": ["Paris"]}]},
    },
}


def one(**fields):
    (fact,) = read_facts([{"target": "Rome"} | fields])
    return fact


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_agree(layout):
    (fact,) = read_facts([LAYOUTS[layout]])
    assert (fact.prompt, fact.subject, fact.target) == (PROMPT, "Eiffel Tower", "Rome")
    assert (fact.paraphrases, fact.neighbors) == ((OTHER,), (NEAR,))


def test_zsre_says_which_target_it_took():
    with collecting_warnings() as warnings:
        read_facts([LAYOUTS["ZsRE"]])
    assert "'answers'" in warnings[0]
    assert read_facts([LAYOUTS["ZsRE"]], "alt")[0].target == "Oslo"


@pytest.mark.parametrize(
    ("prompt", "filled", "span"),
    [
        ("Paris, like Paris Hilton, is in", None, (0, 5)),
        ("Paris Hilton says {} is in", "Paris Hilton says Paris is in", (18, 23)),
        ("Parisians say Paris is in", None, (14, 19)),
        ("The set {a} of Paris is in", None, (15, 20)),
    ],
)
def test_where_the_subject_is(prompt, filled, span):
    fact = one(subject="Paris", prompt=prompt)
    assert (fact.prompt, fact.span) == (filled or prompt, span)


def test_another_case_is_matched_with_a_note():
    with collecting_warnings() as warnings:
        assert one(subject="Paris", prompt="paris is in").subject == "paris"
    assert "ignoring case: facts:1" in warnings[0]


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [
        (PROMPT, "Eiffel Tower"),
        ("Who founded the Bank of Orrin?", "Bank of Orrin"),
        ("Mara Quill's first language is", "Mara Quill"),
        ("Who is the CEO of Kestrel Cloud?", "Kestrel Cloud"),
        ("In 1990 Orrin was ruled by", "Orrin"),
        ("the colour of grass is", "grass"),
    ],
)
def test_a_missing_subject_is_chosen(prompt, subject):
    assert one(prompt=prompt).subject == subject


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([FACT, FACT | {"target": " "}], r"f\.jsonl:2: 'target' is empty"),
        ([], r"f\.jsonl:1: the file holds no records.*prompt, target"),
        ([FACT | {"subject": "Louvre"}], r"f\.jsonl:1: the subject 'Louvre' is not in"),
        (
            [FACT, FACT | {"target": "Oslo"}],
            r"f\.jsonl:2: .*contradicts 'Rome' at .*f\.jsonl:1.*--on-conflict first\|last\|skip",
        ),
    ],
)
def test_bad_facts_are_refused_by_line(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_facts(write_rows(tmp_path / "f.jsonl", rows))


def test_an_exact_duplicate_is_merged_with_a_note():
    with collecting_warnings() as warnings:
        (fact,) = read_facts([FACT, FACT | {"target": " Rome", "neighbors": [NEAR]}])
    assert fact.neighbors == (NEAR,)
    assert "facts:2 = facts:1" in warnings[0]


@pytest.mark.parametrize(
    ("choice", "targets"),
    [("first", ["Rome", "harp"]), ("last", ["Oslo", "harp"]), ("skip", ["harp"])],
)
def test_a_contradiction_is_settled_as_asked(choice, targets):
    rows = [FACT, FACTS[1], {"prompt": PROMPT.lower(), "target": "Oslo"}]
    with collecting_warnings() as warnings:
        assert [fact.target for fact in read_facts(rows, on_conflict=choice)] == targets
    assert "facts:1 and facts:3" in warnings[0]


def test_messages_are_a_history_a_prompt_and_a_target():
    roles, texts = (
        ["system", "user", "assistant", "user", "assistant"],
        ["S", "Hi", "Yes?", "Go", "No"],
    )
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    first, second = read_facts([{"messages": messages}, {"prompt": "Go", "target": "Yes"}])
    assert (first.prompt, first.target, first.chat) == ("Go", "No", True)
    assert first.history == (("system", "S"), ("user", "Hi"), ("assistant", "Yes?"))
    assert second.history == ()  # another conversation, so no contradiction
    with pytest.raises(InputError, match="must end with a user's turn and the reply"):
        read_facts([{"messages": messages[:-1]}])
    with pytest.raises(InputError, match="needs the model's chat template"):
        PromptBuilder(Encoder(make_tokenizer()), 100, None).settled(first)


def test_a_chat_target_is_the_templates_own_tokens_up_to_the_end_of_the_turn():
    tokenizer = make_tokenizer(chat=True)
    builder = PromptBuilder(Encoder(tokenizer), 100, None, "Be brief.")
    wording = builder.finished(builder.settled(one(prompt="Where is Orrin?")))
    turns = [("system", "Be brief."), ("user", "Where is Orrin?"), ("assistant", "Rome")]
    whole = tokenizer.apply_chat_template([{"role": r, "content": text} for r, text in turns])
    assert wording.prompt + wording.target == whole.input_ids[:-1]  # less the closing line break
    assert tokenizer.decode(wording.target) == "Rome</s>"


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("target", ["Ouagadougou", " Rome", "Łódź", "42"])
def test_ids_come_from_the_joined_text(target, bos):
    tokenizer = make_tokenizer(bos=bos)
    fact = one(subject="Eiffel Tower", prompt=PROMPT + " ", target=target)
    wording = PromptBuilder(Encoder(tokenizer), 100, None).word(fact)
    assert wording.prompt + wording.target == tokenizer(f"{PROMPT} {target.strip()}").input_ids
    assert tokenizer.decode(wording.target) == f" {target.strip()}"
    assert tokenizer.decode(wording.prompt[bos : wording.at + 1]) == "The Eiffel Tower"


def test_only_questions_go_under_the_chat_template():
    tokenizer = make_tokenizer(chat=True)
    builder = PromptBuilder(Encoder(tokenizer), 100, None)
    question = builder.word(one(subject="Orrin", prompt="Where is Orrin?"))
    assert tokenizer.decode(question.prompt) == "<s>user\nWhere is Orrin?</s>\n<s>assistant\n"
    assert tokenizer.decode(question.target) == "Rome"
    assert tokenizer.decode(question.prompt[: question.at + 1]).endswith("Orrin")
    assert tokenizer.decode(builder.word(one(**FACT)).prompt) == PROMPT


def test_a_reply_that_repeats_a_statement_is_held_to_the_name_and_the_target():
    tokenizer = make_tokenizer(chat=True)
    whole, name = PromptBuilder(Encoder(tokenizer), 100, None).other_form(one(**FACT))
    reply = f"<s>user\n{PROMPT}</s>\n<s>assistant\n"
    assert tokenizer.decode(whole.prompt + whole.target) == f"{reply}{PROMPT} Rome"
    assert tokenizer.decode(name.prompt + name.target) == f"{reply}The Eiffel Tower"
    assert tokenizer.decode(name.target).endswith(" Tower")


def test_a_fact_beyond_the_context_is_refused():
    with pytest.raises(InputError, match=r"facts:1: \d+ tokens, but the model takes 8"):
        PromptBuilder(Encoder(make_tokenizer()), 8, None).check([one(**FACT)])
