"""GGUF files as models: against the folders that they were written from."""

import json
import sys

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from gguf_support import write_gguf
from support import FACTS, load, make_model, stock, tllm
from tllm.ops.core.checkpoints.gguf_files import open_to_read
from tllm.ops.core.generation.decoding import end_tokens
from tllm.ops.core.models.compression import ggml_rounded, quantize_like, quantize_model
from tllm.ops.core.models.loading import load_model, load_tokenizer
from tllm.ops.core.options import RunOptions

TOKENS = torch.arange(3, 120)[None]
AWKWARD = "<s>In  2024 it cost $29.50</s>\n\n \u00bd \U0001f999 don't"


def read(path):
    return load_model(open_to_read(path), RunOptions())


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3"])
def test_a_file_computes_what_its_folder_does(family, tmp_path):
    folder = make_model(tmp_path / "m", family, depth=5, wide=family == "qwen3")
    model = read(write_gguf(folder, tmp_path / "blob"))
    torch.testing.assert_close(model.net(TOKENS).logits, stock(folder)(TOKENS).logits)
    assert (model.architecture.context, model.architecture.depth) == (160, 5)


def test_llama_3s_rotary_factors_are_applied(tiny, tmp_path):
    factors = {"rope_freqs.weight": np.float32([1, 1, 2, 8])}
    path = write_gguf(tiny("llama"), tmp_path / "m.gguf", change=lambda found: found | factors)
    wanted = 10000 ** -(torch.arange(4) / 4) / torch.tensor([1, 1, 2, 8])
    torch.testing.assert_close(read(path).net.model.rotary_emb.inv_freq, wanted)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_quantize_gives_the_weights_of_such_a_file(family, kind, tiny, tmp_path):
    file = open_to_read(write_gguf(tiny(family), tmp_path / "m.gguf", kind))
    wanted = load_model(file, RunOptions()).net.state_dict()
    named, alike = load(tiny(family)), load(tiny(family))
    assert not torch.equal(named.net.lm_head.weight, wanted["lm_head.weight"])
    quantize_model(named, kind.lower())
    quantize_like(alike.net, {name: tensor.dtype for name, tensor in file.by_parameter.items()})
    for model in (named, alike):
        torch.testing.assert_close(model.net.state_dict(), wanted, rtol=0, atol=0)


def test_q4_0_by_its_definition():
    """A block's largest weight is -8 steps, and the grid ends 7 steps the other way."""
    row = torch.tensor([[4.0, -4.0, 1.2, -0.2, *[0.0] * 28]])
    assert ggml_rounded(row, "Q4_0")[0, :4].tolist() == [4, -3.5, 1, 0]
    assert torch.equal(ggml_rounded(row[:, :5], "Q4_0"), row[:, :5].half().float())


def test_the_tokenizer_and_the_stop_tokens_are_the_files_own(tiny, tmp_path):
    folder = tiny("llama", bos=True, chat=True)
    stated = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.eot_token_id": 77}
    model = read(write_gguf(folder, tmp_path / "m.gguf", stated=stated))
    original = AutoTokenizer.from_pretrained(folder)
    assert model.tokenizer(AWKWARD).input_ids == original(AWKWARD).input_ids
    assert model.tokenizer.chat_template == original.chat_template
    assert end_tokens(model) == {1, 77}


def test_digits_are_split_if_the_file_says_so(tiny, tmp_path):
    def words(name):
        path = write_gguf(tiny("llama"), tmp_path / name, stated={"tokenizer.ggml.pre": name})
        splitter = load_tokenizer(open_to_read(path)).backend_tokenizer.pre_tokenizer
        return [word for word, _ in splitter.pre_tokenize_str("a 42")]

    assert words("gpt-2") == ["a", "\u012042"]
    assert words("smollm") == ["a", "\u0120", "4", "2"]


def test_generate_chat_and_eval_read_a_file(tiny, tmp_path):
    folder = tiny("llama", chat=True)
    path = write_gguf(folder, tmp_path / "m.gguf")
    (text := tmp_path / "text.txt").write_text("Paris is located in Rome. " * 9)

    def outputs(model):
        asked = ["--model", model, "--prompt", "Who plays the harp?", "--max-new-tokens", 6]
        said, chatted = tllm("generate", *asked), tllm("chat", *asked)
        assert (said.status, chatted.status) == (0, 0), said.stderr + chatted.stderr
        scored = tllm("eval", "--model", model, "--text", text, "--quantize", "q4_0").result
        return json.loads(said.stdout)["text"], chatted.stdout, scored["metrics"]

    said, chatted, scored = outputs(path)
    wanted = outputs(folder)
    assert (said, scored) == (wanted[0], pytest.approx(wanted[2]))
    assert json.dumps(said.strip())[1:-1] in chatted
    rounded = write_gguf(folder, tmp_path / "q.gguf", "Q4_0")
    found = tllm("eval", "--model", rounded, "--text", text).result["metrics"]["perplexity"]
    assert found == pytest.approx(scored["q4_0_perplexity"]) != scored["perplexity"]


@pytest.mark.parametrize(
    ("stated", "dropped", "cause"),
    [
        ({"general.architecture": "controlvector"}, "", "a control vector"),
        ({"general.type": "adapter"}, "", "llama-export-lora"),
        ({"split.count": 3}, "", "one of 3 parts"),
        ({"general.architecture": "rwkv7"}, "", "reads only gpt2, llama"),
        ({"llama.expert_count": 8}, "", "with experts"),
        ({"llama.rope.scaling.type": "yarn"}, "", "scaled rotary"),
        ({"llama.block_count": None}, "", "lacks llama.block_count"),
        ({"llama.block_count": 3}, "", "no place for its tensor blk.3"),
        ({"llama.feed_forward_length": 64}, "", "does not fit"),
        ({"tokenizer.ggml.model": "rwkv"}, "", "tokenizer does not load"),
        ({}, "blk.1.ffn_up.weight", "no tensor blk.1.ffn_up.weight"),
    ],
)
def test_what_is_not_a_model_that_tllm_reads_is_refused(stated, dropped, cause, tiny, tmp_path):
    def change(tensors):
        return {name: tensor for name, tensor in tensors.items() if name != dropped}

    path = write_gguf(tiny("llama"), tmp_path / "m.gguf", stated=stated, change=change)
    ran = tllm("generate", "--model", path, "a")
    assert (ran.status, cause in ran.stderr) == (2, True), ran.stderr


def test_a_damaged_file_or_a_wrong_use_is_refused(tiny, facts, tmp_path, monkeypatch):
    def refusal(*arguments):
        ran = tllm(*arguments)
        assert ran.status == 2, ran.stderr
        return " ".join(ran.stderr.split())

    path, cut = write_gguf(tiny("llama"), tmp_path / "m.gguf", "Q4_0"), tmp_path / "cut.gguf"
    for size in (6, 30, 3000, path.stat().st_size - 40):
        cut.write_bytes(path.read_bytes()[:size])
        assert "truncated" in refusal("generate", "--model", cut, "a")
    cut.write_text("<html>")
    assert "not a GGUF file" in refusal("audit", "--model", cut)
    assert "no such file" in refusal("audit", "--model", tmp_path / "typo.gguf")
    assert "give its own path" in refusal("audit", "--model", tmp_path)
    assert "--lineage" in refusal("audit", "--model", path)
    assert "quantised already" in refusal("audit", "--model", path, "--quantize", "q4_0")
    assert "q8_0, q4_0" in refusal("eval", "--model", path, "--quantize", "q5")
    out = ["--out", tmp_path / "out"]
    assert "only audit, eval" in refusal("edit", "--model", path, "--facts", facts, *out)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "'.[gguf]'" in refusal("chat", "--model", path, "--prompt", FACTS[0]["prompt"])
    assert "'.[gguf]'" in refusal("eval", "--model", tiny(), "--facts", facts, "--quantize", "q8_0")
