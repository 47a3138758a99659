"""Our rounding against llama.cpp's, and weights that it leaves as they are."""

import gguf
import pytest
import torch
from torch.testing import assert_close

from support import load, stock
from tllm.ops.edit.quantized import formats
from tllm.ops.edit.quantized.mixtures import Mixture
from tllm.ops.edit.quantized.snapping import moment_of, snapped

# Every 27th value from the sixth, as llama.cpp's build 9222 stores the row of the test below.
K_QUANTS = {
    "q4_k": [-0.3824, -0.8197, -0.5458, -0.1244, 1.0275, -1.401, 1.6508, -0.3756, -1.718, -2.8676],
    "q6_k": [-0.3575, -0.7475, -0.585, -0.2234, 1.04, -1.5245, 1.6403, -0.3352, -1.7784, -2.7301],
}


def noise(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def stored(rows, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    return torch.tensor(gguf.dequantize(gguf.quantize(rows.detach().numpy(), kind), kind))


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "q8_0"])
def test_plain_formats_are_the_gguf_packages(name):
    rows = noise(8, 64)
    rows[0, :32], rows[1, :32] = 0, 1e-9
    assert getattr(formats, name)(rows)(rows).equal(stored(rows, name))


@pytest.mark.parametrize("name", K_QUANTS)
def test_k_quants_are_llama_cpps(name):
    i = torch.arange(256)
    rows = torch.stack([(i * i * 37 % 101 - 50) * (1 + i // 32) / 97, torch.zeros(256)])
    found = getattr(formats, name)(rows)(rows)
    assert_close(found[0, 5::27], torch.tensor(K_QUANTS[name]), atol=1e-4, rtol=0)
    assert not found[1].any()


def test_the_activations_of_shut_units_round_to_zero():
    rows = torch.tensor([1e-40, 0.0]).repeat(1, 16)
    assert formats.q8_0(rows)(rows).equal(torch.zeros(1, 32))


def test_snapped_rows_are_stored_exactly_and_still_cancel_a_large_mean():
    states, rows = 10 * noise(128, seed=1) + noise(500, 128), noise(20, 128, seed=2)
    rows[:, 32:64] = 0
    found = snapped(rows, moment_of(states, states))
    assert all(stored(found, name).equal(found) for name in ("q4_0", "q5_0"))
    assert found.bfloat16().float().equal(found)
    assert not found[:, 32:64].any()
    ours, nearest = ((states @ (x - rows).T).norm() for x in (found, stored(rows, "q4_0")))
    assert ours < nearest / 4


def test_a_mixture_runs_and_differentiates_as_the_quantised_model_does(tiny):
    source, tokens = tiny("llama", chat=True, wide=True), torch.arange(2, 22)[None]
    model, quantised = load(source), stock(source)
    for weight in quantised.model.layers.parameters():
        weight.data = stored(weight, "q4_0") if weight.dim() == 2 else weight.data

    def run(net):
        inputs = noise(1, 20, 128).requires_grad_()
        logits = net(inputs_embeds=inputs).logits
        return logits, torch.autograd.grad(logits.gather(2, tokens[..., None]).sum(), inputs)[0]

    with Mixture(model, "q4_0").applied():
        inside = run(model.net)
    after = run(model.net)
    for found, exact, wanted in zip(inside, after, run(quantised), strict=True):
        assert (found - wanted).norm() < (exact - wanted).norm() / 4  # activations are rounded too
    assert_close(after[0], run(stock(source))[0], atol=1e-4, rtol=0)
