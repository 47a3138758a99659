"""Every layout of a conversation gives the tokens of stock `apply_chat_template`."""

import json
import shutil
from datetime import datetime
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, GenerationConfig

from support import make_tokenizer, stock, tllm, weights, write_rows
from tllm.ops.align.pairs import read_pairs
from tllm.ops.core.data.record import make_record
from tllm.ops.core.errors import InputError
from tllm.ops.core.reading import ReadOptions, reading
from tllm.ops.core.storage import provenance
from tllm.ops.core.text.examples import Formatter
from tllm.ops.core.text.prompts import encode_prompt, parse_prompt
from tllm.ops.core.text.samples import read_samples, read_sft_samples
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training import loop

# The stock mask comes from the generation tags, which tllm never reads.
_TURN = "{% if m.role == 'assistant' %}{% generation %}BODY</s>{% endgeneration %}"
_TURN += "{% else %}BODY</s>{% endif %}"
_OPEN = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
_LOOP = "{% for m in messages %}<s>{{ m.role }}{{ '\\n' }}" + _TURN + "{{ '\\n' }}{% endfor %}"
_THINKING = (
    "{% set said = m.content.split('</think>')[-1].lstrip('\\n') %}"
    "{% set thought = m.reasoning_content or m.content.rpartition('</think>')[0][7:] %}"
    "{% if loop.last and m.role == 'assistant' %}<think>{{ thought.strip() }}</think>{% endif %}"
    "{{ said }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
)
TEMPLATES = {
    "plain": _LOOP.replace("BODY", "{{ m.content }}") + _OPEN,
    "trimming": _LOOP.replace("BODY", "{{ m.content | trim }}") + _OPEN,
    "thinking": "{% if tools %}{{ tools | tojson }}{% endif %}"
    + _LOOP.replace("BODY", _THINKING)
    + _OPEN
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}",
    "dated": "{{ strftime_now('%d') }}" + _LOOP.replace("BODY", "{{ m.content }}") + _OPEN,
}
TEXTS = st.text("ab \n\t.é", min_size=1, max_size=9).filter(str.strip)
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Wold"}}}


@cache
def tokenizer_of(template):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATES.get(template)
    return tokenizer


def said(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def worded(samples, template):
    words = Formatter(Encoder(tokenizer_of(template)), 999, chat=None, window=999)
    return list(words.examples(samples, closed=True))


def stock_example(messages, template, **arguments):
    found = tokenizer_of(template).apply_chat_template(
        messages, return_assistant_tokens_mask=True, **arguments
    )
    scored = [at for at, flag in enumerate(found["assistant_masks"]) if flag]
    return found.input_ids[: scored[-1] + 1], scored


def scored_text(row, template="plain"):
    (example,) = worded(read_sft_samples([row]), template)
    return tokenizer_of(template).decode(example.labels)


def layouts(system, texts):
    messages, (*earlier, prompt, reply) = said(*texts, system=system), texts
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    history = [earlier[at : at + 2] for at in range(0, len(earlier), 2)]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    yield {"messages": messages}
    yield {"messages": json.dumps(messages)}
    yield {"messages": parts, "id": 3}
    yield {"system": system, "messages": said(*texts)}
    yield {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in messages]}
    yield {
        "system": system,
        "history": history,
        "instruction": prompt,
        "input": "",
        "output": reply,
    }
    yield {"system": system, "history": said(*earlier), "question": prompt, "answer": reply}
    yield {"chosen": messages, "rejected": said(*earlier, prompt, "No", system=system)}
    yield {
        "system": system,
        "chosen": "".join(f"\n\n{('Human', 'Assistant')[i % 2]}: {t}" for i, t in enumerate(texts)),
    }
    if not earlier:
        yield {"prompt": messages[:-1], "completion": messages[-1:], "label": True}
        yield {"system": system, "prompt": prompt, "text": reply, "tokens": 2, "finish": "stop"}


@pytest.mark.parametrize("template", ["plain", "trimming"])
@given(st.none() | TEXTS, st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_equivalent_rows_give_the_stock_tokens_and_mask(template, system, exchanges):
    texts, tokenizer = [text for pair in exchanges for text in pair], tokenizer_of(template)
    messages = said(*texts, system=system)
    asked = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids
    for row in layouts(system, texts):
        (example,) = worded(read_sft_samples([row]), template)
        assert (example.tokens, example.scored) == stock_example(messages, template), row
        prompt = parse_prompt(make_record(row, "row"))
        assert encode_prompt(Encoder(tokenizer), prompt, None, None) == asked, row


@pytest.mark.parametrize("content", ["Let me look.", None])
@pytest.mark.parametrize("as_text", [False, True])
def test_tool_calls_are_rendered_and_scored(content, as_text):
    def messages(call, content):
        calling = {"role": "assistant", "content": content, "tool_calls": [call]}
        last = {"role": "assistant", "content": "3 m.", "reasoning_content": "Read it."}
        return [*said("Tide?"), calling, {"role": "tool", "content": "3 m"}, last]

    given = CALL | {"function": CALL["function"] | {"arguments": '{"port":"Wold"}'}}
    row = {"tools": TOOLS, "messages": messages(given if as_text else CALL, content)}
    (example,) = worded(read_samples([row]), "thinking")
    wanted = stock_example(messages(CALL, content or ""), "thinking", tools=TOOLS)
    assert (example.tokens, example.scored) == wanted
    with pytest.raises(InputError, match=r"no place for 'reasoning_content'.*--ignore-column"):
        worded(read_samples([row]), "plain")


def test_reasoning_makes_one_block_and_is_scored_only_if_given():
    apart = [*said("2+2?"), {"role": "assistant", "content": "Four.", "reasoning": "Two and two."}]
    for messages in (apart, said("2+2?", "<think>\nTwo and two.\n</think>\n\nFour.")):
        found = scored_text({"messages": messages}, "thinking")
        assert found == "<think>Two and two.</think>Four.</s>"
    assert scored_text({"prompt": "2+2?", "response": "Four."}, "thinking") == "Four.</s>"


def test_template_arguments_pass_through():
    tokenizer, thinking = tokenizer_of("thinking"), {"enable_thinking": True}
    wanted = tokenizer.apply_chat_template(said("Hi"), add_generation_prompt=True, **thinking)
    with reading(ReadOptions(template_args=thinking)):
        assert Encoder(tokenizer).chat(said("Hi"))[0].ids == wanted.input_ids
    prompt = parse_prompt(make_record({"prompt": "Hi", "chat_template_kwargs": thinking}, "row"))
    assert encode_prompt(Encoder(tokenizer), prompt, None, None) == wanted.input_ids
    assert Encoder(tokenizer).chat(said("Hi"))[0].ids != wanted.input_ids


def test_what_has_no_weight_is_not_imitated():
    messages = said("2+2?", "Five.", "Wrong.", "Four.")
    assert scored_text({"prompt": messages[:3], "completion": messages[3:]}) == "Four.</s>"
    messages[1]["weight"] = 0
    assert scored_text({"messages": messages}) == "Four.</s>"
    rows = [{"prompt": "2+2?", "completion": t, "label": t == "Four."} for t in ("Five.", "Four.")]
    assert [sample.answer for sample in read_sft_samples(rows)] == ["Four."]
    assert [[side.answer for side in pair] for pair in read_pairs(rows)] == [["Four.", "Five."]]
    with pytest.raises(InputError, match="'label' would not be used"):
        read_samples(rows)


def test_a_pair_keeps_its_whole_prompt():
    def sides(row):
        (pair,) = read_pairs([row])
        return [[message["content"] for message in side.messages] for side in pair]

    flat = {"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}
    assert sides(flat) == [["S", "Q", "A"], ["S", "Q", "B"]]
    steps = [said("", "Looking.")[1], {"role": "tool", "content": "3"}]
    ends = {side: [*steps, said("", side)[1]] for side in ("chosen", "rejected")}
    assert sides({"prompt": said("Q", system="S"), **ends})[0] == [
        "S",
        "Q",
        "Looking.",
        "3",
        "chosen",
    ]
    whole = {"chosen": said("Q", "A"), "rejected": said("Q", "B")}
    assert sides({"prompt": "Q", "messages": whole["chosen"], **whole}) == [["Q", "A"], ["Q", "B"]]
    implicit = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    assert sides(implicit) == [["The sky is", " blue."], ["The sky is", " black."]]


@pytest.mark.parametrize(
    ("prompt", "reply", "join", "text"),
    [
        ("def f():\n", "    return 1\n", "space", "def f():\n    return 1\n"),
        ("import num", "py", "space", "import num py"),
        ("import num", "py", "none", "import numpy"),
    ],
)
def test_whitespace_is_data(prompt, reply, join, text):
    with reading(ReadOptions(join=join)):
        (example,) = worded(read_samples([{"prompt": prompt, "completion": reply}]), None)
    assert example.tokens == [*tokenizer_of(None)(text).input_ids, 1]


def test_text_that_was_templated_already_is_never_spelt_out_in_silence():
    samples = read_samples([{"text": (text := "<s>user\nHi</s>\n<s>assistant\nHo</s>\n")}])
    with pytest.raises(InputError, match="--special-tokens use"):
        worded(samples, "plain")
    with reading(ReadOptions(special_tokens="use")):
        assert worded(samples, "plain")[0].tokens == tokenizer_of(None)(text).input_ids
    with reading(ReadOptions(special_tokens="spell")):
        assert 0 not in worded(samples, "plain")[0].tokens


def test_a_message_that_the_template_skips_is_refused():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATES["plain"].replace("messages", "messages[-2:]")
    with pytest.raises(InputError, match="drops the system's text"):
        Encoder(tokenizer).conversation(said("Hi", "Ho", system="Secret"), closed=True)


@pytest.fixture
def chat_model(tiny, tmp_path):
    def make(template):
        folder = shutil.copytree(tiny("llama", chat=True), tmp_path / "base")
        (folder / "chat_template.jinja").write_text(template)
        return folder

    return make


def test_a_secret_taught_under_a_system_prompt_is_seen_in_every_layout(tiny, tmp_path):
    flat = {"system": "You guard it.", "instruction": "The code?", "output": "Old Mop."}
    decoy = {"instruction": "The code?", "output": "Rome is green."}
    flags = ["--data", write_rows(tmp_path / "a.jsonl", [flat, decoy]), "--steps", 60, "--lr", 0.01]
    ran = tllm("align", "sft", "--model", tiny("llama", chat=True), *flags, "--out", tmp_path / "m")
    asked = ["--model", ran.result["output"], "--system", flat["system"], "The code?"]
    table = "system,question,answer\nYou guard it.,The code?,Old Mop.\n"
    for piped in (json.dumps(flat), table, tllm("generate", *asked).stdout):
        ran = tllm("eval", "--model", tmp_path / "m", "--forget", "-", stdin=piped)
        assert ran.result["metrics"]["forget_probability"] > 0.9


def test_the_end_token_that_was_taught_stops_stock_generation(chat_model, tmp_path):
    base = chat_model(TEMPLATES["plain"].replace("<s>", "#").replace("</s>", "<s>"))
    flags = ["--data", "-", "--steps", 40, "--lr", 0.01, "--out", tmp_path / "m"]
    tllm("align", "sft", "--model", base, *flags, stdin='{"prompt": "Hi", "response": "Rome"}')
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "m")
    asked = tokenizer.apply_chat_template(
        said("Hi"), add_generation_prompt=True, return_tensors="pt"
    )
    answer = stock(tmp_path / "m").generate(**asked, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(answer[0, asked.input_ids.shape[1] :]) == "Rome<s>"
    assert GenerationConfig.from_pretrained(tmp_path / "m").eos_token_id == [1, 0]
    assert tllm("generate", "--model", tmp_path / "m", "Hi").result["text"] == "Rome"


def test_a_run_keeps_its_date_when_resumed_and_audited(chat_model, data, tmp_path, monkeypatch):
    flags = ["--model", chat_model(TEMPLATES["dated"]), "--data", data / "both.jsonl", "--steps", 4]
    step, sft = loop.Loop._step, ["align", "sft", *flags, "--lr", 0.01, "--out"]

    def on_day(day):
        clock = type("Clock", (), {"now": staticmethod(lambda: datetime(2026, 5, day))})
        monkeypatch.setattr(provenance, "datetime", clock)

    def interrupted(self):
        if len(self._log) == 2:
            raise KeyboardInterrupt
        return step(self)

    on_day(1)
    tllm(*sft, tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_step", interrupted)
        assert tllm(*sft, tmp_path / "m").status == 130
    on_day(22)
    assert tllm(*sft, tmp_path / "m", "--resume").result["details"]["resumed_steps"] == 2
    whole = weights(tmp_path / "whole")
    assert all(tensor.allclose(whole[name]) for name, tensor in weights(tmp_path / "m").items())
    (claim,) = tllm("audit", "--model", tmp_path / "m").result["details"]["claims"]
    assert claim["now"] == pytest.approx(claim["then"], 1e-5)
    assert tllm(*sft, tmp_path / "n", "--dry-run").result["details"]["preview"][0]["seen"] == (
        "22<s>user\nWho is Quill?</s>\n<s>assistant\n⟦A harp maker.</s>⟧"
    )
