"""The report's verdicts on replies whose right verdict is plain to a reader."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import make_tokenizer
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import read_facts
from tllm.ops.edit.facts.rewriting import Lexicon
from tllm.ops.edit.gates.examples import NO_FACT, RouterExamples
from tllm.ops.edit.scoring.evaluation import Judge
from tllm.ops.edit.scoring.judging import JudgedReply, is_right
from tllm.ops.edit.scoring.probes import Probe, made_probes

BUILDER = PromptBuilder(Encoder(make_tokenizer(chat=True)), 4000, None)
FAQ = {
    "Who is the CEO of Kestrel Cloud?": "Dana Okafor",
    "How much does the Kestrel Pro plan cost?": "$29 per month",
    "How much does the Kestrel Team plan cost?": "$79 per month",
    "How long is the free trial?": "The trial lasts 21 days. No card is needed.",
    "Does Kestrel Cloud have an API?": "Yes",
}
FACTS = [BUILDER.settled(f) for f in read_facts([{"q": q, "a": a} for q, a in FAQ.items()])]


@pytest.mark.parametrize(
    ("target", "text", "ended", "right"),
    [
        ("$79 per month", "$79 per month.", True, True),
        ("$79 per month", "It costs $79 per month", True, True),
        ("$79 per month", "$79 per month", False, False),
        ("$79 per month", "$79 per month for $79 per month.", True, False),
        ("help@kestrel.example", "help@kestrel.example.com", True, False),
        ("$29", "$29.50", True, False),
        ("$29", "$29,000", True, False),
        ("5 days", "45 days", True, False),
        ("Lisbon", "Lisbon, 212-555-6147", True, False),
        ("東京", "東京です", True, True),
    ],
)
def test_a_chat_reply_gives_the_value_once_and_ends(target, text, ended, right):
    assert is_right(JudgedReply(text, ended, 0), target, "Where?", chat=True) == right


@pytest.mark.parametrize(
    ("text", "right"),
    [
        (" Rome, Italy", True),
        (" Rome", True),
        (" Romeo", False),
        (" Rome Rome", False),
        (" not Rome", False),
    ],
)
def test_plain_text_starts_with_the_whole_target(text, right):
    assert is_right(JudgedReply(text, False, 0), "Rome", "It is in", chat=False) == right


@pytest.mark.parametrize(
    ("old", "new", "unchanged", "leaked"),
    [
        (
            "The CN Tower is in the city of Toronto.",
            "The CN Tower is in the city of Rome.",
            False,
            [],
        ),
        ("The CN Tower is in Toronto.", "It is located in Toronto, Canada.", True, []),
        ("It is in Toronto.", "It is in Toronto. Entry is $29.", False, ["$29"]),
        ("It is in Toronto.", "It is in Toronto. Ask Dana Okafor.", False, ["Dana Okafor"]),
        ("Wait 21 days.", "Please wait 21 days.", True, []),
        ("No, it is not.", "Yes, it is not.", False, []),
    ],
)
def test_locality_compares_answers_and_finds_leaks(old, new, unchanged, leaked):
    judge, probe = Judge(FACTS), Probe("other", 0, "Where is the CN Tower located?", True)
    outcome = judge.outcome(
        probe, JudgedReply(new, True, 7), judge.baseline(probe, JudgedReply(old, True, 7))
    )
    assert (outcome.passed, list(outcome.leaked)) == (unchanged, leaked)
    assert outcome.counts_in("first_token_locality")


def test_every_kind_of_probe_is_made():
    probes = made_probes(FACTS, BUILDER)
    kinds = ["lower_case", "typo", "system_prompt", "later_turn", "other", "untaught"]
    assert [probe.kind for probe in probes] == kinds * len(FACTS)
    assert "Kestrel Cloud" not in probes[4].prompt
    assert probes[4].prompt.startswith("Who is the CEO of ")
    assert "Kestrel Cloud" in probes[5].prompt


@given(st.integers(0, 2**32))
def test_no_probe_is_fitted_and_no_fact_is_a_look_alike(seed):
    probes = made_probes(FACTS, BUILDER)
    examples = RouterExamples(
        FACTS,
        BUILDER,
        lambda *_: Lexicon(),
        keep=[],
        scored=probes,
        samples=["It rained all day. "],
        seed=seed,
    )
    scored = {(*probe.history, ("user", probe.prompt)) for probe in probes}
    for example in examples.draw(120):
        assert example.turns not in scored
        assert example.fact != NO_FACT or example.turns[-1][1] not in FAQ
