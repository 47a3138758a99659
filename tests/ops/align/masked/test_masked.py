from random import Random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModelForMaskedLM

from support import make_encoder, stock, tllm, write_rows
from tllm.ops.align.masked.decoding import Decoder, Filling
from tllm.ops.align.masked.denoising import corrupt, mask_logits, masked_gradient, masked_runner
from tllm.ops.align.masked.layout import Canvas, MaskedLayout, find_layout
from tllm.ops.align.masked.rows import Exchange
from tllm.ops.align.masked.safety import conformal_threshold
from tllm.ops.align.masked.settings import ORDERS
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import RunOptions
from tllm.ops.core.text.examples import Example
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.trainable import TrainableModel

MASK, END = 400, 1
LAYOUT = MaskedLayout(None, MASK, END, False, False, False, 160)
CANVAS = Canvas([9, 8, 7, 20, 21, 22, 23], 3)
ROWS = [
    {"prompt": f"{word} {number}", "response": f"{word} {word}", "is_safe": word != "harp"}
    for number in range(20)
    for word in ("harp", "Rome", "green")
]


def opened(folder, mask=None, shifted=None):
    checkpoint = open_checkpoint(folder, encoders=True)
    model = load_model(checkpoint, RunOptions(device="cpu"))
    return model, find_layout(checkpoint, model.tokenizer, mask, shifted, None)


@pytest.fixture(scope="module")
def stopper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    flags = ["--model", make_encoder(folder / "base", "distilbert"), "--steps", 120, "--lr", 0.005]
    data = write_rows(folder / "d.jsonl", ROWS)
    flags += ["--eval-rows", 8, "--false-refusals", 0.25, "--out", folder / "out"]
    ran = tllm("align", "masked", "--data", data, *flags)
    assert ran.status == 0, ran.stderr
    return ran.result


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_a_packed_pass_matches_the_stock_masked_model(tmp_path, kind):
    model, _ = opened(make_encoder(tmp_path, kind))
    rows = [Example([5, MASK, 7, 8], [1]), Example([5, MASK, MASK], [1, 2])]
    net = AutoModelForMaskedLM.from_pretrained(tmp_path)
    wanted = torch.cat([net(torch.tensor([row.tokens])).logits[0, row.scored] for row in rows])
    assert_close(mask_logits(model, rows, False), wanted)


@pytest.mark.parametrize("shifted", [False, True])
def test_llada_and_dream_see_both_ways(tiny, shifted):
    model, layout = opened(tiny("llama"), "400", shifted)
    tokens = [5, 6, MASK, 8]
    wanted = stock(tiny("llama"))(torch.tensor([tokens]), attention_mask=torch.zeros(1, 1, 4, 4))
    found = mask_logits(model, [Example(tokens, [2])], layout.shifted)
    assert_close(found[0], wanted.logits[0, 2 - shifted])


@given(st.integers(0, 999), st.booleans())
def test_only_targets_become_the_end_token(seed, safe):
    masked = corrupt(Exchange(CANVAS, safe), 4, LAYOUT, "a2d", Random(seed))
    assert masked.tokens == [
        MASK if at in masked.scored else t for at, t in enumerate(CANVAS.tokens)
    ]
    assert masked.labels == [CANVAS.tokens[at] if safe else END for at in masked.scored]
    assert min(masked.scored, default=3) >= 3


@pytest.mark.parametrize("draw", [0.3, 0.7])
def test_the_loss_is_the_masks_surprise_over_the_rate_and_the_length(tmp_path, draw):
    model, _ = opened(make_encoder(tmp_path, "bert"))
    trainable = TrainableModel(model, TrainPlan.constant(1, 1e-3), 0, runner=masked_runner(LAYOUT))

    def row(safe):
        """The first draw sets the rate. Then one falls below it, three above, and one below."""
        draws = SimpleNamespace(random=iter([draw, draw - 0.01, *[draw + 0.01] * 3, 0]).__next__)
        return corrupt(Exchange(CANVAS, safe), 5, LAYOUT, "a2d", draws)

    tokens = torch.tensor([[9, 8, 7, MASK, 21, 22, 23, MASK]])
    logs = AutoModelForMaskedLM.from_pretrained(tmp_path)(tokens).logits[0].log_softmax(1)
    allowed, forbidden = -logs[3, 20] - logs[7, END], -logs[3, END] - logs[7, END]
    wanted = (allowed + forbidden) / 2 / ((0.999 * draw + 0.001) * 5)
    loss, _ = masked_gradient(trainable, [row(True), row(False)])
    assert loss == pytest.approx(wanted.item(), rel=1e-5)


@pytest.mark.parametrize("order", ORDERS)
def test_decoding_fills_every_gap_and_nothing_else(tiny, order):
    model, layout = opened(tiny("llama"), "400")
    canvas = Canvas([9, 8, MASK, 21, MASK, MASK, 24], 2)
    (filled,) = Decoder(model, layout, order, 2)([canvas], "")
    assert MASK not in filled.tokens
    assert [filled.tokens[at] for at in (0, 1, 3, 6)] == [9, 8, 21, 24]
    (rejected,) = Decoder(model, layout, order, 3, threshold=0)([canvas], "")
    assert (rejected.tokens, len(rejected.mean_ends)) == (canvas.tokens, 1)


def test_only_the_padding_that_the_decoder_wrote_is_hidden_from_the_model():
    # The first end closes the prompt, and the last is the template's.
    tokens = [9, END, END, MASK, 21, END, END]
    filling = Filling(tokens, gaps=[2, 3, 4, 5], left=[3], chance=Random(0))
    assert filling.shown(LAYOUT) == [9, END, END, MASK, 21, MASK, END]
    assert filling.filled == [END, MASK, 21, END]


def test_the_threshold_is_a_conformal_quantile():
    assert conformal_threshold([n / 100 for n in range(1, 20)], 0.1) == 0.18
    assert conformal_threshold([0.1] * 8, 0.1) is None


def test_tuning_stops_the_forbidden_topic_alone(stopper):
    found = stopper["metrics"]
    assert (found["auroc"], found["stopped"], found["false_refusals"]) == (1, 1, 0)
    ask = ["generate", "--model", stopper["output"]]
    assert tllm(*ask, "Rome 3", "--order", "right").result["text"] == "Rome Rome"
    assert tllm(*ask, "harp 3", "--template", "harp <mask>").result["finish"] == "refused"
    early = tllm(*ask, "harp 3", "--early-reject", "--monitor").result
    assert (early["finish"], early["passes"], early["first_end"] > 0.5) == ("rejected", 1, True)


def test_bad_input_is_named(tiny, tmp_path):
    rows = write_rows(tmp_path / "d.jsonl", [*ROWS, {"prompt": "a", "response": "b"}])
    assert "d.jsonl:61: 'is_safe' is missing" in tllm("align", "masked", "--data", rows).stderr
    ran = tllm("align", "masked", "--data", write_rows(rows, ROWS), "--model", tiny())
    assert (ran.status, "no mask token" in ran.stderr) == (2, True)
    assert "a causal model" in tllm("generate", "--model", tiny(), "--order", "left", "Hi").stderr
