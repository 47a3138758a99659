"""The router as MLP weights, against the gates that they stand for."""

import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from tllm.ops.edit.gates.router import (
    STEEPNESS,
    Router,
    RouterFeatures,
    gate_wiring,
    hidden_wiring,
)


def test_a_pair_of_units_opens_as_the_log_odds_cross_zero():
    torch.manual_seed(0)
    ends, others = torch.randn(2, 2, 200, 8)
    ends[:, :, 0], others[:, :, 0] = 1, 0  # the steady entry that stands in for a bias
    ends[:, :, 1] /= 2
    router = Router(torch.randn(3, 8), torch.randn(3, 8), torch.randn(2, 8))
    features = RouterFeatures(ends, others)
    wired = hidden_wiring(router, features) | gate_wiring(router, features, ends[1])

    hidden = (ends[0] @ router.hidden.T).relu() @ router.outputs
    assert_close(silu(ends[0] @ wired["hidden"].T) @ wired["outputs"], hidden, atol=0.1, rtol=0)

    opened = (ends[1] @ router.gates.T / 0.4 + 0.5).clamp(0, 1)
    units = (ends[1] @ wired["gates"].T).relu()
    assert_close((units[:, ::2] - units[:, 1::2]) / STEEPNESS, opened, atol=0.01, rtol=0)
    ones = torch.stack([wired["hidden_one"], wired["gate_one"]])
    assert_close(ends @ ones[:, :, None], torch.ones(2, 200, 1), atol=0.01, rtol=0)
