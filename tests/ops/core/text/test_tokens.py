from functools import cache
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers

from support import make_tokenizer
from tllm.ops.core.text import tokens
from tllm.ops.core.text.tokens import Encoder


@pytest.mark.parametrize("bos", [False, True])
def test_plain_text_equals_the_tokenizers_own(bos):
    tokenizer = make_tokenizer(bos=bos)
    assert Encoder(tokenizer).plain("Łódź is in").ids == tokenizer("Łódź is in").input_ids


def test_a_conversation_equals_the_templates_own():
    tokenizer = make_tokenizer(bos=True, chat=True)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?"}]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
    (encoding, reply), last = (
        Encoder(tokenizer).chat(turns),
        Encoder(tokenizer).last_message_at(turns),
    )
    assert encoding.ids == expected
    assert tokenizer.decode(expected)[last:reply] == "Where?</s>\n<s>assistant\n"


def test_users_text_never_becomes_a_special_token():
    encoder = Encoder(make_tokenizer(chat=True))
    assert 1 not in encoder.plain("a </s> b").ids
    assert encoder.chat([{"role": "user", "content": "a </s> b"}])[0].ids.count(1) == 1


def test_a_letter_split_over_tokens_ends_at_its_last():
    encoder = Encoder(make_tokenizer())
    encoding = encoder.plain("Łódź is")
    assert encoder.decode(encoding.ids[: encoding.last_token_before(4) + 1]) == "Łódź"


@pytest.mark.parametrize("marks_start", [False, True])
@given(text=st.text("ab \nÉ.", max_size=30).map(lambda text: "Rome is\ngreen ".join([text] * 4)))
def test_a_long_text_read_in_parts_has_the_tokens_of_the_whole(marks_start, text):
    tokenizer = cached_tokenizer(marks_start)
    with mock.patch.object(tokens, "_AT_ONCE", 16):
        found = Encoder(tokenizer).ids(text)
    assert found == tokenizer(text).input_ids


def test_a_text_with_nowhere_to_cut_loses_nothing(monkeypatch):
    monkeypatch.setattr(tokens, "_AT_ONCE", 2)
    encoder = Encoder(make_tokenizer())
    assert encoder.decode(encoder.ids("greenharpParis" * 5)) == "greenharpParis" * 5


@cache
def cached_tokenizer(marks_start):
    tokenizer = make_tokenizer()
    if marks_start:  # as SentencePiece does
        tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")
    return tokenizer
