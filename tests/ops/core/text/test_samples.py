import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import formatter, write_rows
from tllm.ops.core.errors import InputError
from tllm.ops.core.text.samples import Sample, read_samples

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where?"},
    {"role": "assistant", "content": "Rome"},
    {"role": "user", "content": "Why </s>?"},
    {"role": "assistant", "content": "It is green."},
]


@pytest.mark.parametrize(
    ("row", "chat", "closed", "scored"),
    [
        ({"prompt": "Paris is", "response": "green"}, False, True, " green</s>"),
        ({"Question": "Paris is ", "Answer": " green\n"}, False, False, " green\n"),
        ({"prompt": "Where?", "completion": "Rome"}, True, True, "Rome</s>"),
        ({"messages": TURNS}, True, True, "Rome</s>It is green.</s>"),
        ({"messages": TURNS}, True, False, "RomeIt is green."),
        ({"text": "Paris is green"}, True, True, " is green</s>"),
    ],
)
def test_only_replies_and_running_text_are_scored(tiny, row, chat, closed, scored):
    words = formatter(tiny(chat=chat))
    (example,) = words.examples(read_samples([row]), closed=closed)
    assert words.encoder.decode(example.labels) == scored


def test_a_conversation_is_worded_as_generation_would_word_it(tiny):
    words = formatter(tiny(chat=True))
    (example,) = words.examples(read_samples([{"messages": TURNS}]))
    assert example.tokens[: example.last_turn().scored[0]] == words.encoder.chat(TURNS[:-1])[0].ids


@pytest.mark.parametrize("bos", [False, True])
@given(text=st.text("ab c", min_size=12, max_size=80), window=st.integers(8, 30))
def test_windows_score_every_token_once(tiny, bos, text, window):
    words = formatter(tiny(bos=bos), window=window)
    examples = words.examples([Sample("", text=text)], closed=True)
    ids = words.encoder.ids(text) + words.encoder.end
    assert [token for example in examples for token in example.labels] == ids[0 if bos else 1 :]
    assert max(len(example.tokens) for example in examples) <= window


def test_a_folder_may_mix_text_tables_and_rows(tmp_path):
    (tmp_path / "a.txt").write_text("Some prose.\r\n")
    (tmp_path / "b.csv").write_text("Question;Answer\nAge?;007\n", encoding="utf-16")
    write_rows(tmp_path / "c.jsonl", [{"text": ""}, {"messages": TURNS}])
    assert [p.answer for p in read_samples(tmp_path)] == ["Some prose.\n", "007", "It is green."]


def test_all_bad_rows_are_named():
    rows = [
        {"messages": TURNS[:2]},
        {"prompt": "Where?", "response": " "},
        {"title": "x"},
        {"messages": [{"role": "narrator", "content": "x"}, TURNS[2]]},
    ]
    with pytest.raises(
        InputError, match=r"(?s)1: the messages.*2: 'resp.*3: give.*4: unknown role"
    ):
        read_samples(rows)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "nothing to score"),
        ({"prompt": "q " * 200, "response": "a"}, "the model takes 160"),
        ({"messages": TURNS[:3]}, "without a chat template"),
    ],
)
def test_rows_that_the_model_cannot_take_are_refused(tiny, row, cause):
    with pytest.raises(InputError, match=f"data:1: .*{cause}"):
        formatter(tiny()).examples(read_samples([row]))
