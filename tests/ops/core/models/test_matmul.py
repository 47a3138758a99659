"""The oneDNN products against PyTorch's own. Tiny models are too small to reach them unasked."""

import pytest
import torch
from torch.testing import assert_close

from support import load, stock
from tllm.ops.core.models import matmul

CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.mark.parametrize("transposed", [False, True])
def test_fast_products_and_their_gradients_equal_plain_ones(transposed):
    torch.manual_seed(0)
    weight = torch.randn(700, 99).T if transposed else torch.randn(99, 700)
    given = [x.requires_grad_() for x in (torch.randn(2, 20, 700), weight, torch.randn(99))]
    fast, plain = matmul.differentiable_linear(*given), given[0] @ weight.T + given[2]
    assert fast.grad_fn.name() == "_LinearBackward" or not matmul._AVAILABLE
    assert_close(fast, plain, **CLOSE)
    assert_close(*(torch.autograd.grad(y.square().mean(), given) for y in (fast, plain)), **CLOSE)


@pytest.mark.parametrize("count", [40, 200])
def test_a_gram_matrix_is_whole(count):
    rows = torch.randn(count, 700, generator=torch.Generator().manual_seed(0))
    matmul.add_gram(total := torch.ones(700, 700), rows)
    assert_close(total, 1 + rows.T @ rows, **CLOSE)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_on_fast_products_has_the_stock_gradients(tiny, family, monkeypatch):
    def gradients(net):
        net.requires_grad_()(ids, labels=ids).loss.backward()
        return {name: parameter.grad for name, parameter in net.named_parameters()}

    monkeypatch.setattr(matmul, "_SMALLEST_WEIGHT", 0)
    ids = torch.arange(2, 42).view(2, 20)
    assert_close(gradients(load(tiny(family)).net), gradients(stock(tiny(family))), **CLOSE)
