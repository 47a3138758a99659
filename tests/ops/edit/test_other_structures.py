"""Mixtures of experts, hybrids and multimodal models, checked through stock transformers."""

from functools import cache

import pytest
import torch
from model_trials import save_tiny, stock_logits, whole_stock
from torch.testing import assert_close

from support import FACTS, load, make_tokenizer, weights
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.forward import trace
from tllm.ops.core.models.packing import pack
from tllm.ops.edit import EditSettings, edit_facts, experts
from tllm.ops.edit.assumptions import for_editing, gains
from tllm.ops.edit.gates.layout import obstacle
from tllm.ops.edit.locate import refinement
from tllm.ops.edit.locate.head import Head
from tllm.ops.edit.locate.writing import dual_update, least_squares_update, null_space_update
from tllm.ops.edit.matrices import OutputMatrix
from tllm.ops.edit.settings import make_plan
from tllm.ops.edit.statistics import covariances

TEXT = torch.randint(2, 400, (4, 12), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def folder(kind, depth=2, **changes):
        return save_tiny(tmp_path_factory.mktemp(kind), kind, depth=depth, **changes)

    return folder


def assert_states(folder, facts):
    net, tokenizer = whole_stock(folder), make_tokenizer()
    for fact in facts:
        asked = len(tokenizer(fact["prompt"]).input_ids)
        tokens = tokenizer(f"{fact['prompt']} {fact['target']}").input_ids
        assert stock_logits(net, tokens).argmax(1)[asked - 1 : -1].tolist() == tokens[asked:]


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("mixtral", ".w2."),  # routed experts, stored one by one
        ("qwen2_moe", "shared_expert.down_proj"),  # which a sigmoid scales
        ("jamba", "down_proj"),  # state-space layers, with an MLP or experts
        ("mamba2", "mixer.out_proj"),
        ("dbrx", "attn.out_proj"),  # its experts are of its own kind, and follow this matrix
        ("llava", "language_model"),
    ],
)
def test_the_edited_copy_states_the_facts_and_keeps_all_else(saved, tmp_path, kind, part):
    source = saved(kind, 4 if kind == "dbrx" else 2)
    result = edit_facts(FACTS, tmp_path / "m", model=source)
    assert result.metrics["efficacy"] == 1
    assert_states(result.output, FACTS)
    before, after = weights(source), weights(result.output)
    changed = {name for name in before if not before[name].equal(after[name])}
    assert before.keys() == after.keys()
    assert changed == set(result.details["changed_tensors"])
    assert all(part in name for name in changed)


def test_a_mixture_takes_a_second_edit_on_a_patch(saved, tmp_path):
    first = edit_facts(FACTS[:2], tmp_path / "a", model=saved("mixtral"), patch=True)
    assert_states(edit_facts(FACTS[2:], tmp_path / "b", model=first.output).output, FACTS)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])  # the second is transposed, with biases
def test_routed_keys_say_what_a_change_to_the_experts_does(saved, kind):
    model, net = for_editing(load(saved(kind))), whole_stock(saved(kind))
    matrix, outputs = OutputMatrix(model, 1), []
    keys = matrix.keys(trace(model, pack(TEXT[:1]), [1]).keys[1])
    update = torch.randn(32, 4 * 48, generator=torch.Generator().manual_seed(0))
    net.model.layers[1].mlp.experts.register_forward_hook(lambda *x: outputs.append(x[2]))
    stock_logits(net, TEXT[0])
    net.get_parameter(matrix.parameter).add_(matrix.laid_out(update))
    stock_logits(net, TEXT[0])
    assert_close(outputs[1] - outputs[0], keys @ update.T, atol=1e-4, rtol=1e-4)
    blocks = torch.stack([own.T @ own / len(own) for own in keys.split(48, 1)])
    assert_close(covariances(model, TEXT[:1], [1])[1], blocks)


def test_experts_that_do_not_act_as_their_keys_say_are_left_alone(saved, monkeypatch):
    real = experts.by_expert

    def doubled(*given):
        return ((expert, rows, 2 * keys) for expert, rows, keys in real(*given))

    monkeypatch.setattr(experts, "by_expert", doubled)
    shape = for_editing(load(saved("mixtral"))).architecture
    assert shape.mlp_output(1) == "model.layers.1.self_attn.o_proj"
    assert not shape.additive


def test_a_narrow_shared_expert_gives_way_to_the_routed_ones(saved):
    narrow = for_editing(load(saved("qwen2_moe", shared_expert_intermediate_size=16)))
    assert OutputMatrix(narrow, 0).parameter == "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize("null", [False, True])
def test_the_dual_solve_is_the_plain_one_with_a_block_diagonal_covariance(null):
    torch.manual_seed(0)
    text = torch.randn(200, 6) * torch.logspace(-1, 0.5, 6)
    block, turn = text.T @ text / 200, torch.randperm(6)
    blocks = torch.stack([block, block[turn][:, turn]])  # alike, so that one threshold serves
    keys, residuals = torch.randn(5, 12), torch.randn(5, 3)
    solve = null_space_update if null else least_squares_update
    expected = solve(torch.block_diag(*blocks), 7, keys.T @ keys, residuals.T @ keys)
    assert_close(dual_update(blocks, 7, keys, residuals, null=null), expected)


def test_few_wide_keys_keep_their_products_in_their_own_span():
    keys = torch.randn(5, 40, generator=torch.Generator().manual_seed(0))
    keys[3] = keys[0]
    coordinates, basis = refinement._in_own_span(keys)
    assert_close(coordinates @ basis.T, keys)
    assert_close(basis.T @ basis, torch.eye(5))


@pytest.mark.parametrize(
    ("kind", "changes", "exact"),
    [
        ("granite", {"residual_multiplier": 0.25}, True),
        ("qwen2_moe", {}, True),
        ("olmo2", {}, True),
        ("mixtral", {}, True),
        ("dbrx", {}, False),
        ("minicpm3", {}, False),  # it scales what its last norm gives
    ],
)
def test_the_shortcut_to_the_head_knows_whether_it_is_exact(saved, kind, changes, exact):
    model = for_editing(load(saved(kind, **changes)))
    head = Head(model)
    update = 0.3 * torch.randn(32, head.matrix.inputs, generator=torch.Generator().manual_seed(0))
    features = head.features(TEXT[:1], [12], "")
    unchanged = head.all_logits(features, slice(None), None)
    assert_close(unchanged, stock_logits(model.net, TEXT[0]), atol=1e-3, rtol=0)
    with head.matrix.changed_by(update):
        error = head.all_logits(features, slice(None), update) - stock_logits(model.net, TEXT[0])
    assert head.exact == exact == bool(error.abs().max() < 1e-3)


def test_a_blocks_scale_is_measured(saved):
    model = for_editing(load(saved("granite", residual_multiplier=0.25)))
    assert_close(gains(model, [0, 1]), torch.full((2,), 0.25))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("deepseek_v3", None),
        ("mixtral", "plain gated MLP"),
        ("bitnet", "plain gated MLP"),  # a norm comes before the output matrix
        ("qwen2_moe", "normalised or scaled"),
    ],
)
def test_gates_need_units_that_act_as_they_assume(saved, kind, cause):
    found = obstacle(for_editing(load(saved(kind, 4))).architecture)
    assert cause in found if cause else found is None


def test_a_hybrids_default_layers_are_those_with_an_mlp(saved):
    shape = load(saved("nemotron_h", 4)).architecture
    assert [found.kind for found in shape.projections][:3] == ["mixer", "shared expert", "mixer"]
    assert make_plan(EditSettings(), shape, 1).layers == (1,)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("jetmoe", {}, "has a matrix of its own"),
        ("hrm_text", {"L_cycles": 2}, "gives no gradient"),  # its first cycle runs without one
    ],
)
def test_a_model_that_cannot_be_edited_is_told_why(saved, tmp_path, kind, changes, cause):
    with pytest.raises(InputError, match=cause):
        edit_facts(FACTS, tmp_path / "m", model=saved(kind, 4, **changes))
