import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from support import CONFIGS, SAMPLES, load, rewrite_weights, stock, weights
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError, RunError
from tllm.ops.core.models.saving import changed_tensors, save_checkpoint, save_patch
from tllm.ops.core.storage.lineage import read_lineage

NAME = "transformer.h.1.mlp.c_proj.weight"
TOKENS = torch.tensor([[5, 6, 7]])


def resave(source, out, exact=None, dtype="auto"):
    checkpoint = open_checkpoint(source)
    out.mkdir()
    changed = changed_tensors(load(source), checkpoint, exact or {})
    save_checkpoint(checkpoint, changed, out, dtype)
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def set_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


@pytest.mark.parametrize("family", CONFIGS)
def test_saving_nothing_new_reproduces_every_byte(tiny, tmp_path, family):
    source = tiny(family, shard="60KB", dtype=torch.bfloat16)
    assert contents(resave(source, tmp_path / "out")) == contents(source)


def test_old_style_names_and_buffers_survive(scratch_model, tmp_path):
    buffer = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    rewrite_weights(
        scratch_model, lambda t: {k.removeprefix("transformer."): v for k, v in t.items()} | buffer
    )
    (scratch_model / "owner.key").write_text("private")
    out = resave(scratch_model, tmp_path / "out", {NAME: torch.ones(96, 32)})
    before, after = weights(scratch_model), weights(out)
    assert after.keys() == before.keys()
    assert [k for k in after if not after[k].equal(before[k])] == ["h.1.mlp.c_proj.weight"]
    assert stock(out).get_parameter(NAME).eq(1).all()
    assert not (out / "owner.key").exists()


def test_another_dtype_reaches_weights_config_and_index(tiny, tmp_path):
    source = tiny(shard="60KB", dtype=torch.bfloat16)
    out = resave(source, tmp_path / "out", dtype="float32")
    assert_close(weights(out), {k: v.float() for k, v in weights(source).items()}, atol=0, rtol=0)
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(v.nbytes for v in weights(out).values())


def test_overflow_in_the_saved_type_is_refused(tiny, tmp_path):
    with pytest.raises(RunError, match="not finite in float16"):
        resave(tiny(dtype=torch.float16), tmp_path / "out", {NAME: torch.full((96, 32), 1e6)})


def test_the_hash_follows_content_and_not_layout(tiny):
    whole, sharded, other = (open_checkpoint(f) for f in (tiny(), tiny(shard="60KB"), tiny(seed=1)))
    assert whole.weights_hash == sharded.weights_hash != other.weights_hash


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


DAMAGE = {
    "model.safetensors: truncated": truncate,
    f"missing tensor.*{NAME}": lambda f: rewrite_weights(
        f, lambda t: {k: v for k, v in t.items() if k != NAME}
    ),
    "missing tensor": lambda f: rewrite_weights(
        f, lambda t: {f"_module.{k}": v for k, v in t.items()}
    ),
    f"{NAME} holds NaN": lambda f: rewrite_weights(f, lambda t: t | {NAME: t[NAME] * torch.nan}),
    f"{NAME} is quantised": lambda f: rewrite_weights(f, lambda t: t | {NAME: t[NAME].char()}),
    f"{NAME} has shape": lambda f: rewrite_weights(f, lambda t: t | {NAME: t[NAME][1:]}),
    "quantization_config": lambda f: set_config(f, quantization_config={"quant_method": "fp8"}),
    "does not know the model type 'mixtrol'": lambda f: set_config(f, model_type="mixtrol"),
    "pickled.*pytorch_model.bin": lambda f: (f / "model.safetensors").rename(
        f / "pytorch_model.bin"
    ),
    "no tokenizer": lambda f: (f / "tokenizer.json").unlink(),
    "config.json: not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "Git LFS": lambda f: (f / "model.safetensors").write_text("version https://example.org"),
    "both full weights and adapter": lambda f: (f / "adapter_config.json").write_text("{}"),
    "Upgrade tllm": lambda f: (f / "tllm.json").write_text('{"format_version": 99}'),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_by_name(scratch_model, message):
    DAMAGE[message](scratch_model)
    with pytest.raises(InputError, match=message):
        load(scratch_model)


def test_a_missing_shard_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny(shard="60KB"), tmp_path / "m")
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name}: missing"):
        open_checkpoint(folder)


def make_adapter(base, folder, targets):
    torch.manual_seed(0)
    wrapped = get_peft_model(
        stock(base), LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    wrapped.save_pretrained(folder)
    return wrapped


def test_an_adapter_is_merged_into_the_output(tiny, tmp_path):
    wrapped = make_adapter(tiny("llama"), tmp_path / "adapter", ["q_proj"])
    out = resave(tmp_path / "adapter", tmp_path / "out")
    assert_close(stock(out)(TOKENS).logits, wrapped(TOKENS).logits, atol=1e-4, rtol=0)
    before, after = weights(tiny("llama")), weights(out)
    assert all(after[k].equal(before[k]) != ("q_proj" in k) for k in before)


def test_an_adapter_with_wrong_keys_is_refused(tiny, tmp_path):
    make_adapter(tiny("llama"), tmp_path, ["q_proj"])
    path = tmp_path / "adapter_model.safetensors"
    save_file({f"x.{k}": v.clone() for k, v in load_file(path).items()}, path)
    with pytest.raises(InputError, match="does not match its base"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_on_a_tied_head_is_refused(tiny, tmp_path):
    make_adapter(tiny(), tmp_path, ["lm_head"])
    with pytest.raises(InputError, match="tied"):
        load(tmp_path)


def test_a_patch_loads_only_over_its_own_base(tiny, scratch_model, tmp_path):
    patch = tmp_path / "patch"
    patch.mkdir()
    save_patch(open_checkpoint(scratch_model), {NAME: torch.ones(96, 32)}, patch)
    assert load(patch).matrix(1).eq(1).all()
    moved = shutil.move(scratch_model, tmp_path / "far/moved")
    with pytest.raises(InputError, match="--base"):
        open_checkpoint(patch)
    assert open_checkpoint(patch, str(moved)).kind == "patch"
    with pytest.raises(InputError, match="other weights"):
        open_checkpoint(patch, str(tiny(seed=1)))


def test_a_strangers_lineage_cannot_reach_outside_its_folder(scratch_model, tmp_path):
    (tmp_path / "secret").write_text("private")
    (scratch_model / "tllm").mkdir()
    (scratch_model / "tllm/link").symlink_to(tmp_path / "secret")
    assert open_checkpoint(scratch_model).evidence() == {}
    text = (SAMPLES / "v1/patch/tllm.json").read_text()
    (scratch_model / "tllm.json").write_text(text.replace("tllm/1-edit", "tllm/../.."))
    with pytest.raises(InputError, match="must be a relative path"):
        read_lineage(scratch_model)
