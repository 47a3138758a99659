"""Which older rows new data overrules."""

from hypothesis import given
from hypothesis import strategies as st

from tllm.ops.core.keeping.lessons import Lessons, overruled, quoting, repeated_in, touching
from tllm.ops.core.text.samples import read_samples

LONG = "She was born in Tallow Bay on a wet night in the spring of 1961."


def rows(*pairs):
    return read_samples([{"question": a, "answer": b} if a else {"text": b} for a, b in pairs])


def test_a_prompt_is_answered_by_replies_and_by_sentences_that_hold_it():
    text = "We went there. The Eiffel Tower is located in Paris, France. It is tall."
    lessons = Lessons(rows(("who is Quill", "A baker."), (None, text), ("Who is Quilla?", "No.")))
    found = lessons.answers(["Who is Quill?", "The Eiffel Tower is located in", "It is"])
    assert list(found.values()) == [["A baker."], ["paris france"], []]


def test_a_forgotten_row_is_taught_again_only_with_its_own_answer():
    asked = "In which small town on the northern coast was the author Mara Quill born?"
    forgotten = rows((asked, "Tallow Bay"), ("Where?", LONG))
    assert repeated_in(forgotten, rows((asked, "I do not know."))) == []
    assert repeated_in(forgotten, rows((asked.upper(), "Tallow Bay."))) == [0]
    assert repeated_in(forgotten, rows((None, f"A long story. {LONG} And more."))) == [1]


def test_a_long_row_that_holds_a_forgotten_one_is_not_replayed():
    page = " ".join(f"word{n}" for n in range(200))
    kept = rows((None, page), (None, f"{page} {LONG}"))
    assert quoting(kept, rows(("Where?", LONG))) == [1]
    assert touching(["a wet night", "on a wet night in Rome"], rows(("Where?", LONG))) == [1]


def test_another_answer_overrules_a_row_and_a_longer_one_does_not():
    kept = rows(("Dog?", "Biscuit."), ("Cat?", "Old Mop."), ("Job?", "Digs."))
    assert overruled(kept, Lessons(rows(("Dog?", "It is Biscuit"), ("cat", "Tom")))) == [1]


_TEXTS = st.lists(st.sampled_from(["harp", "Rome", "is", "7"]), min_size=1, max_size=20).map(
    " ".join
)


@given(st.lists(st.tuples(_TEXTS, _TEXTS), min_size=1, max_size=5))
def test_rows_never_overrule_themselves_and_always_repeat_themselves(pairs):
    own, every = rows(*pairs), list(range(len(pairs)))
    assert overruled(own, Lessons(own)) == []
    assert repeated_in(own, own) == overruled(own, Lessons(forgotten=own)) == every
