"""The router as MLP weights, against the gates that they stand for."""

import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from tllm.ops.edit.gates.router import Router, RouterFeatures, paired, wiring


def test_a_pair_of_units_adds_its_facts_value_as_the_log_odds_cross_zero():
    torch.manual_seed(0)
    ends, others = torch.randn(2, 2, 200, 8)
    ends[:, :, 0], others[:, :, 0] = 2, 0  # the steady entry that stands in for a bias
    router = Router(torch.randn(3, 8), torch.randn(3, 8), torch.randn(2, 8))
    wired, values = wiring(router, RouterFeatures(ends, others)), torch.randn(2, 8)

    hidden = (ends[0] @ router.hidden.T).relu() @ router.outputs
    assert_close(silu(ends[0] @ wired["hidden"].T) @ wired["outputs"], hidden, atol=0.1, rtol=0)

    opened = (ends[1] @ router.gates.T / 0.4 + 0.5).clamp(0, 1)
    added = (ends[1] @ wired["gates"].T).relu() @ paired(values)
    assert_close(added, opened @ values, atol=1e-3, rtol=0)
    assert_close(ends @ wired["multipliers"][:, :, None], torch.ones(2, 200, 1), atol=0.01, rtol=0)
