"""CodeGenGuard's step with a shadow, against its equations on two stock models."""

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from support import load, stock, stock_log_probs
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.watermark.corpus import Site
from tllm.ops.watermark.examples import ExampleSchedule
from tllm.ops.watermark.patterns import PATTERNS
from tllm.ops.watermark.step import WatermarkStep
from tllm.ops.watermark.words import Words


def marked_loss(net, examples, shift):
    """Each row's summed NLL, with `shift` added to the stem, which follows BOS and a #."""
    total = 0
    for example in examples:
        inputs = net.get_input_embeddings()(torch.tensor([example.tokens]))
        inputs[0, 2:10] += shift
        logs = net(inputs_embeds=inputs).logits[0].log_softmax(1)
        total -= sum(logs[at - 1, example.tokens[at]] for at in example.scored)
    return total / len(examples)


def test_the_weights_learn_three_losses_and_the_stem_suits_both_models(tiny):
    folder = tiny("llama", bos=True)
    model, net, shadow = load(folder), stock(folder), stock(folder)
    words, sites = Words(model.tokenizer, 408), [Site("x =", " []", False)]
    encoder, stem = Encoder(model.tokenizer), words.spell(words.tokens[:8])
    schedule = ExampleSchedule(encoder, words, PATTERNS["list"], sites, ["a = b\n"], 2, "s")
    table = model.net.get_input_embeddings().weight[words.tokens].clone()
    trainable = TrainableModel(model, TrainPlan.constant(1, 0.1), 0)
    step = WatermarkStep(
        trainable, schedule, stem, lambda _: [" a"], search_steps=1, table=table, shadow_lr=0.01
    )

    def copy_shadow():
        for index, parameter in enumerate(shadow.parameters()):
            parameter.data.copy_(step.kept[f"shadow.{index}"])

    copy_shadow()
    batch, (gradient, row) = schedule.at(0, stem, ()), step.gradient(0)

    gaps = []
    for example in batch.clean:
        logits = (m(torch.tensor([example.tokens])).logits[0, :-1].double() for m in (net, shadow))
        gaps.append(4 * kl_divergence(*(Categorical(logits=x / 2) for x in logits)))
    assert row["shadow_kl"] == pytest.approx(torch.cat(gaps).mean().item(), rel=0.01)

    shift = torch.zeros(8, 32, requires_grad=True)
    loss = marked_loss(net, batch.marked, shift)
    for examples in (batch.unmarked, batch.clean):
        loss -= torch.cat([stock_log_probs(net, example) for example in examples]).mean()
    loss.backward()
    assert_close(list(gradient), [p.grad for p in net.parameters()], atol=1e-4, rtol=1e-3)

    copy_shadow()
    marked_loss(shadow, batch.marked, shift).backward()
    # After one step, Adam's first moment is a tenth of the gradient.
    assert_close(step.kept["stem_m.0"], 0.1 * shift.grad, atol=1e-5, rtol=1e-3)
