"""The tokenizer's files and chat template, which travel with the weights."""

import json
import re
import shutil
from pathlib import Path

import transformers

from support import CHAT_TEMPLATE, tllm
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.saving import save_checkpoint

_OTHERS = ["tekken.json", "qwen.tiktoken", "tiktoken.model", "tokenizer.model.v3", "spm.model"]


def test_every_file_that_a_tokenizer_reads_is_kept(scratch_model, tmp_path):
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = (re.search(r"VOCAB_FILES_NAMES = \{.*?\}", s.read_text(), re.S) for s in sources)
    named = {name for table in tables if table for name in re.findall(r': "(.+?)"', table[0])}
    assert {"merges.txt", "sentencepiece.bpe.model"} < named
    for name in [*named, *_OTHERS, "notes.txt"]:
        (scratch_model / name).touch()
    (out := tmp_path / "out").mkdir()
    save_checkpoint(open_checkpoint(scratch_model), {}, out)
    left = {p.name for p in scratch_model.iterdir()} - {p.name for p in out.iterdir()}
    assert left == {"notes.txt"}


def test_a_processors_template_that_wants_a_list_of_parts_is_used(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    parts = "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
    template = {"chat_template": CHAT_TEMPLATE.replace("{{ m.content }}", parts)}
    (folder / "chat_template.json").write_text(json.dumps(template))
    found, expected = (
        tllm("generate", "--model", model, "Where is Rome?", "--json").rows[0]["text"]
        for model in (folder, tiny("llama", chat=True))
    )
    assert found == expected
