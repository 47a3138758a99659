import pytest

from support import make_tokenizer
from tllm.ops.core.tokens import Encoder


@pytest.mark.parametrize("bos", [False, True])
def test_plain_text_equals_the_tokenizers_own(bos):
    tokenizer = make_tokenizer(bos=bos)
    assert Encoder(tokenizer).plain("Łódź is in").ids == tokenizer("Łódź is in").input_ids


def test_a_conversation_equals_the_templates_own():
    tokenizer = make_tokenizer(bos=True, chat=True)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?"}]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
    encoding, last, reply = Encoder(tokenizer).chat(turns)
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
