"""Mixtures of experts, hybrids, state-space and multimodal models, against stock transformers."""

import json
import shutil
from functools import cache

import pytest
import torch
from model_trials import (
    COMMANDS,
    LONG,
    SHORT,
    Trial,
    check_generation,
    check_logits,
    save_tiny,
    stock_logits,
    whole_stock,
)
from peft import PeftModel
from torch.testing import assert_close

from every_command import Inputs
from support import RETAIN, load, rewrite_weights, tllm, weights, write_rows
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.compression import quantize
from tllm.ops.core.models.forward import (
    Replay,
    final_states,
    runs_packed,
    shifting,
    steered,
    trace,
)
from tllm.ops.core.models.loading import stored_weights
from tllm.ops.core.models.packing import pack
from tllm.ops.core.models.saving import save_patch

EXPERTS = ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "granitemoe"]
HYBRIDS = ["jamba", "lfm2", "qwen3_next", "nemotron_h"]
RECURRENT = ["mamba", "mamba2", "rwkv"]
MULTIMODAL = ["gemma3", "llava", "llama4", "qwen3_5"]
DENSE = ["cohere", "bloom", "gpt_neo"]
_CHANGES = {"granitemoe": {"logits_scaling": 4.0, "residual_multiplier": 0.5}}


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    return cache(lambda k: save_tiny(tmp_path_factory.mktemp(k), k, **_CHANGES.get(k, {})))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("shared"))


@pytest.mark.parametrize("kind", EXPERTS + HYBRIDS + RECURRENT + MULTIMODAL + DENSE)
def test_logits_replies_and_tuning_agree_with_stock(typed, shared, tmp_path, kind):
    model, net = load(typed(kind)), whole_stock(typed(kind))
    check_logits(model, net)
    check_generation(model, net, steps=4)
    Trial(tmp_path, typed(kind), shared).check_tuning()


@pytest.mark.parametrize("command", ["steer", "dp-tune", "align", "audit"])
def test_commands_take_a_hybrid_with_experts(typed, shared, tmp_path, command):
    ran = Trial(tmp_path, typed("granitemoehybrid"), shared).run(COMMANDS[command], command)
    assert ran.rows[0].get("text") is not None or ran.result["metrics"]


def test_private_lora_takes_a_model_with_layers_that_text_never_reaches(typed, shared, tmp_path):
    """Whisper's decoder has cross-attention."""
    ran = Trial(tmp_path, typed("whisper"), shared).run(COMMANDS["dp-tune"], "dp-tune")
    assert 0 < ran.result["metrics"]["epsilon"] <= 1


@pytest.mark.parametrize(
    ("kind", "layer", "name", "role"),
    [
        ("mixtral", 0, "self_attn.o_proj", "mixer"),
        ("deepseek_v3", 0, "mlp.down_proj", "mlp"),
        ("deepseek_v3", 1, "mlp.shared_experts.down_proj", "shared expert"),
        ("mamba2", 0, "mixer.out_proj", "mixer"),
        ("rwkv", 0, "feed_forward.value", "mlp"),
        ("gemma3", 0, "mlp.down_proj", "mlp"),
    ],
)
def test_parts_are_found_from_structure(typed, kind, layer, name, role):
    shape = open_checkpoint(typed(kind)).architecture
    assert "vision" not in shape.blocks[0]
    found = shape.projection(layer)
    assert (found.name, found.kind) == (f"{shape.blocks[layer]}.{name}", role)


@pytest.mark.parametrize("kind", ["mamba2", "bloom", "gemma3n_text", "qwen4_text"])
def test_hooks_reach_each_node_of_stock_passes(typed, kind):
    """The last two have several residual streams, and BLOOM's blocks return tuples."""
    model, net, tree = load(typed(kind)), whole_stock(typed(kind)), pack(LONG)
    assert not runs_packed(model, tree)
    shape, seeded = model.architecture, torch.Generator().manual_seed(0)
    shift, vector = torch.randn(len(tree.tokens), 32, generator=seeded), torch.arange(32.0) / 32
    with shifting(model, {1: shift}), steered(model, {2: vector}):
        logits = model.logits(final_states(model, tree))
    keys = trace(model, tree, [1]).keys[1]

    def steer(_, inputs, output):
        state = output if torch.is_tensor(output) else output[0]
        state += vector.repeat(state.shape[-1] // 32)

    net.get_submodule(shape.blocks[2]).register_forward_hook(steer)
    for sequence, path in zip(LONG, tree.paths, strict=True):

        def move(_, inputs, output, path=path):
            assert_close(keys[path], inputs[0][0], atol=1e-4, rtol=1e-4)
            return output + shift[path]

        with net.get_submodule(shape.mlp_output(1)).register_forward_hook(move):
            assert_close(logits[path], stock_logits(net, sequence), atol=1e-4, rtol=1e-4)


def test_a_replay_of_a_recurrent_model_has_the_gradient_of_a_whole_pass(typed):
    model, tree = load(typed("mamba2")), pack(SHORT)
    nodes = torch.tensor(tree.paths[1][3:] + tree.paths[0][5:])
    own, whole = (torch.zeros(n, 32, requires_grad=True) for n in (len(nodes), len(tree.tokens)))
    replay = Replay(model, tree, 1)
    with shifting(model, {1: own}):
        replay(nodes)[:, 0].sum().backward()
    with shifting(model, {1: whole}):
        final_states(model, tree)[nodes, 0].sum().backward()
    assert own.grad.any()
    assert_close(own.grad, whole.grad[nodes])


@pytest.mark.parametrize("kind", ["gemma3", "llava", "qwen3_5"])
def test_only_the_language_model_changes(typed, tmp_path, kind):
    """Noise moves every weight that is in training, gradient or none."""
    flags = ["--data", write_rows(tmp_path / "rows.jsonl", RETAIN), "--epsilon", 1, "--full"]
    flags += ["--epochs", 1, "--batch-size", 5, "--out", tmp_path / "out"]
    assert tllm("dp-tune", "--model", typed(kind), *flags).status == 0
    old, new = weights(typed(kind)), weights(tmp_path / "out")
    language = {name for name in old if "language_model" in name or "lm_head" in name}
    assert len(old) > len(language) > 0
    assert {name for name in old if not old[name].equal(new[name])} == language


@pytest.mark.parametrize("kind", ["mixtral", "jamba", "qwen3_5"])
def test_stock_peft_loads_an_adapter(typed, data, tmp_path, kind):
    flags = ["--data", data / "forget.jsonl", "--steps", 2, "--lr", 0.01, "--adapter"]
    flags += ["--gradient-checkpointing", "--out", tmp_path / "out"]
    assert tllm("align", "sft", "--model", typed(kind), *flags).status == 0
    adapted = PeftModel.from_pretrained(whole_stock(typed(kind)), tmp_path / "out")
    before = stock_logits(whole_stock(typed(kind)), SHORT[0])
    assert (stock_logits(adapted, SHORT[0]) - before).abs().max() > 0.1
    check_logits(load(tmp_path / "out"), adapted)


def test_one_experts_change_is_stored_in_its_own_tensor(typed, tmp_path):
    source, name = open_checkpoint(typed("mixtral")), "model.layers.1.mlp.experts.gate_up_proj"
    stored, old = stored_weights(source), weights(typed("mixtral"))
    value = stored.read(name)
    value[2, 48:] += 1  # the second half of the rows is the multiplier's
    found = stored.as_stored({name: value})
    (key,) = [key for key in found if not found[key].equal(old[key])]
    assert key == "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    save_patch(source, {key: found[key]}, tmp_path)
    assert load(tmp_path).net.get_parameter(name).equal(value)


def test_a_missing_expert_is_refused(typed, tmp_path):
    folder = shutil.copytree(typed("mixtral"), tmp_path / "model")
    rewrite_weights(folder, lambda all: {n: t for n, t in all.items() if ".experts.3.w2" not in n})
    ran = tllm("generate", "--model", folder, "Hi")
    assert (ran.status, "config.json says (4, 32, 48)" in ran.stderr) == (2, True), ran.stderr


def test_rounding_reaches_the_experts(typed):
    model = load(typed("mixtral"))
    quantize(model.blocks, "int4")
    assert len(model.blocks[0].mlp.experts.down_proj[3, 0].unique()) <= 15


def test_weights_of_a_wider_type_stay_that_wide(data, tmp_path):
    def widen(tensors):
        return {n: t.float() + 1e-4 if n.endswith("A_log") else t for n, t in tensors.items()}

    rewrite_weights(folder := save_tiny(tmp_path / "model", "mamba2", torch.bfloat16), widen)
    flags = ["--data", data / "forget.jsonl", "--steps", 2, "--lr", 0.01, "--out", tmp_path / "out"]
    assert tllm("align", "sft", "--model", folder, *flags).status == 0
    tuned = weights(tmp_path / "out")["backbone.layers.0.mixer.A_log"]
    assert (tuned != tuned.bfloat16().float()).all()


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama", {"model_type": "new", "auto_map": {}}, "its own code, which tllm does not run"),
        ("llama", {"model_type": "vit"}, "is not a language model"),
        ("bart", {"is_encoder_decoder": True}, "is an encoder-decoder"),
        ("bert", {"is_decoder": False}, "is an encoder, which continues no text"),
        ("paligemma", {}, "lets a token see later ones"),
    ],
)
def test_a_refusal_names_its_cause(typed, tmp_path, kind, changes, cause):
    config = shutil.copytree(typed(kind), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    ran = tllm("chat", "--model", config.parent, "--prompt", "Hi")
    assert (ran.status, cause in ran.stderr) == (2, True), ran.stderr
