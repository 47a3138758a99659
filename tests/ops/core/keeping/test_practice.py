"""A drill's loss and verdict, against stock forward passes."""

import pytest
import torch
from torch.nn.functional import kl_div

from support import FORGET, examples_of, load, stock, stock_log_probs
from tllm.ops.core.keeping import practice
from tllm.ops.core.keeping.drills import Drill
from tllm.ops.core.keeping.practice import Practice, reader


def distributions(folder, example):
    logits = stock(folder)(torch.tensor([example.tokens])).logits[0].detach()
    return logits.log_softmax(1)[[at - 1 for at in example.scored]]


def test_with_every_token_on_top_the_divergence_is_kl(tiny, monkeypatch):
    (example,), other = examples_of(tiny(), FORGET[:1]), tiny(seed=1)
    old, new = distributions(tiny(), example), distributions(other, example)
    exact = kl_div(new, old, log_target=True, reduction="batchmean").item()
    few = Practice(reader(load(tiny())), Drill("same", [example]))
    monkeypatch.setattr(practice, "_TOP", 407)
    every = Practice(reader(load(tiny())), Drill("same", [example]))
    assert every.loss(0, new).item() == pytest.approx(exact, rel=1e-3)
    assert 0 < few.loss(0, new).item() < exact  # merging tokens can only lose information
    assert few.loss(0, old).item() == pytest.approx(0, abs=1e-5)


def test_a_level_slips_only_past_its_slack_and_in_its_own_direction(tiny, taught):
    examples, knows, ignorant = examples_of(taught, FORGET), load(taught), load(tiny("llama"))
    net = stock(taught)
    level = sum(stock_log_probs(net, e).mean().exp().item() for e in examples) / len(examples)

    def slipped(aim, start, now, **more):
        return Practice(reader(start), Drill(aim, examples, "probability", **more)).slipped(
            reader(now)
        )

    assert slipped("floor", knows, ignorant, slack=0.5) == [0, 1, 2, 3]
    assert slipped("floor", ignorant, knows, slack=0) == []
    assert slipped("ceiling", ignorant, knows, claimed=0.1, slack=level - 0.11) == [0, 1, 2, 3]
    assert slipped("ceiling", ignorant, knows, claimed=0.1, slack=level - 0.09) == []
    # What is broken at the start is left alone, unless it is due.
    assert slipped("ceiling", knows, knows, claimed=0.1, slack=0.01) == []
    assert slipped("ceiling", knows, knows, claimed=0.1, slack=0.01, is_due=True) != []
