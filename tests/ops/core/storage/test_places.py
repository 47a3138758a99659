"""An adapter or a patch finds its local base by the weights, and takes no others."""

import shutil

import pytest
from peft import LoraConfig, get_peft_model

from support import stock, tllm
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError


@pytest.fixture(params=["adapter", "patch"])
def overlay(request, scratch_model, data, facts, tmp_path):
    ways = {
        "adapter": ["align", "sft", "--data", data / "both.jsonl", "--adapter"],
        "patch": ["edit", "--facts", facts, "--patch"],
    }
    flags = ["--model", scratch_model, "--steps", 1, "--out", tmp_path / "apart/overlay"]
    assert tllm(*ways[request.param], *flags).status == 0
    return tmp_path / "apart/overlay"


def test_a_replaced_base_is_refused(overlay, scratch_model, tiny):
    assert open_checkpoint(overlay).base_folder == scratch_model
    shutil.copytree(tiny(seed=1), scratch_model, dirs_exist_ok=True)
    for base in (None, str(scratch_model)):
        with pytest.raises(InputError, match=f"other weights than {scratch_model}"):
            open_checkpoint(overlay, base)
    assert open_checkpoint(overlay, str(tiny())).base_folder == tiny()


def test_on_another_machine_the_base_is_found_beside_it(overlay, tiny, elsewhere):
    elsewhere()
    shutil.copytree(tiny(seed=1), overlay.with_name("a"))
    with pytest.raises(InputError, match="--base"):
        open_checkpoint(overlay)
    base = shutil.copytree(tiny(), overlay.with_name("b"))
    assert open_checkpoint(overlay).base_folder == base


def test_an_adapter_that_adds_tokens_is_refused_for_that(tiny, tmp_path):
    net = stock(tiny("llama"))
    net.resize_token_embeddings(411, mean_resizing=False)
    adapted = get_peft_model(net, LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    ran = tllm("generate", "--model", tmp_path, "Hi")
    assert (ran.status, "adds 3 token(s)" in ran.stderr) == (2, True)
