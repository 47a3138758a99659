"""Whole tiny models across three roles."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats
from three_roles import kernels, run_roles

from support import rewrite_weights, stock
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.options import RunOptions
from tllm.ops.mpc_infer import ServeSettings
from tllm.ops.mpc_infer.program import calibrating
from tllm.ops.mpc_infer.program.messages import StepMessage
from tllm.ops.mpc_infer.program.transformer import Transformer, read_logits
from tllm.ops.mpc_infer.protocol.emulator import Emulator
from tllm.ops.mpc_infer.services.masked_weights import mask_key
from tllm.ops.mpc_infer.services.owner import calibrated, load_folded, prepare

TOKENS = torch.randint(2, 400, (40,), generator=torch.Generator().manual_seed(5)).tolist()


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """Fresh models have unit gains and no biases, which would hide faults in folding."""

    def disturb(tensors):
        seeded = torch.Generator().manual_seed(0)
        return {
            name: t + 0.2 * torch.randn(t.shape, generator=seeded) * (t.dim() == 1)
            for name, t in tensors.items()
        }

    @cache
    def make(family, depth=4):
        source = tiny(family, depth=depth)
        folder = shutil.copytree(source, tmp_path_factory.mktemp("mpc") / family)
        rewrite_weights(folder, disturb)
        return folder, calibrated(open_checkpoint(folder), RunOptions())[0]

    return make


@pytest.fixture(scope="module")
def owned(model):
    @cache
    def make(family, **settings):
        # Exact mode is slow, and has no rounding errors that more layers would add up.
        folder, calibration = model(family, 2) if settings.get("exact") else model(family)
        return prepare(
            open_checkpoint(folder), ServeSettings(**settings), RunOptions(), calibration
        )

    return make


def feed(engine, plan, pieces, *, logits, known=True):
    net = Transformer(engine, plan)
    steps = [(StepMessage(tokens=len(p), answers=len(p), logits=logits), p * known) for p in pieces]
    return torch.cat([net.step(*step) for step in steps])


def run(owned, *pieces, logits=True):
    def program(engine, role):
        return feed(engine, owned.plan, pieces, logits=logits, known=role == "client")

    found, links = run_roles(program, exact=owned.plan.exact, owned=owned)
    assert not found["server"].any()
    return found["client"], links


@pytest.mark.parametrize("protocol", ["soal", "baseline"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
def test_logits_equal_stock_transformers_with_and_without_the_cache(model, owned, family, protocol):
    served = owned(family, protocol=protocol)
    assert all(any(narrow) == (protocol == "soal") for narrow in served.plan.narrow().values())
    prefix = served.plan.prefix
    wanted = stock(model(family)[0])(torch.tensor([prefix + TOKENS])).logits[0, len(prefix) :]
    for pieces in ([TOKENS], [TOKENS[:37], TOKENS[37:38], TOKENS[38:]]):
        found = read_logits(run(served, *pieces)[0]).log_softmax(1)
        torch.testing.assert_close(found, wanted.log_softmax(1), atol=0.02, rtol=0)


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize(("family", "protocol"), [("gpt2", "soal"), ("llama", "baseline")])
def test_exact_mode_equals_the_emulator_bit_for_bit(owned, family, protocol, logits):
    served = owned(family, protocol=protocol, exact=True)
    wanted = feed(Emulator(kernels(), served.tensors), served.plan, [TOKENS[:4]], logits=logits)
    assert wanted.all()
    assert torch.equal(run(served, TOKENS[:3], TOKENS[3:4], logits=logits)[0], wanted)


def test_the_client_gets_only_the_best_token(model, owned):
    served = owned("llama")
    labels, links = run(served, TOKENS[:5], logits=False)
    best = stock(model("llama")[0])(torch.tensor([served.plan.prefix + TOKENS[:5]])).logits[0, -5:]
    assert (408 - labels.flatten()).tolist() == best.argmax(1).tolist()
    assert links["client", "server"].heard[-1].numel() == 1  # five labels of nine bits


@pytest.mark.parametrize("logits", [True, False])
def test_the_answer_is_withheld_from_the_first_value_out_of_range(owned, logits):
    served = owned("gpt2")
    positions = served.tensors["positions"].clone()
    positions[len(served.plan.prefix) + 3] *= 64
    served = replace(served, tensors=served.tensors | {"positions": positions})
    found, _ = run(served, TOKENS[:3], TOKENS[3:4], TOKENS[4:5], logits=logits)
    assert found[:3].all()
    assert not found[3:].any()


@pytest.mark.parametrize("exact", [False, True])
def test_what_each_party_receives_has_fixed_sizes_and_looks_uniform(owned, exact):
    served, count = owned("llama", exact=exact), 2 if exact else 4
    heard = [
        {pair: link.heard for pair, link in run(served, prompt, logits=False)[1].items()}
        for prompt in ([7] * count, TOKENS[:count], [7] * count)
    ]
    for pair, frames in heard[0].items():
        assert [f.shape for f in frames] == [f.shape for f in heard[1][pair]]
        if pair[0] == "dealer":
            assert not frames
            continue
        # A frame's last word is padded with zeros.
        first, again = (torch.cat([f.flatten()[:-1] for f in heard[i][pair]]) for i in (0, 2))
        assert looks_uniform(first)
        assert looks_uniform(first - again), "a mask served twice"


def looks_uniform(words):
    octets = words.numpy().view(np.uint8).reshape(-1, 8).T
    return min(stats.chisquare(np.bincount(row, minlength=256)).pvalue for row in octets) > 1e-9


def test_the_opened_values_look_uniform(owned, monkeypatch):
    """A share can look random while the sum of the two gives the secret away."""
    from tllm.ops.mpc_infer.protocol.party import Party

    opened, real = [], Party._open

    def spy(self, words, bits):
        found = real(self, words, bits)
        if self.owner:
            opened.append((found.flatten(), bits))
        return found

    monkeypatch.setattr(Party, "_open", spy)
    run(owned("llama"), [7] * 32, logits=False)
    assert len(opened) > 100
    for values, bits in opened:
        ones = (values[:, None] >> torch.arange(bits) & 1).sum(0)
        assert (
            stats.binom.cdf(min(ones.min(), len(values) - ones.max()), len(values), 0.5) > 1e-13
            or len(values) < 50
        )


def test_changed_weights_get_another_mask(owned):
    served = owned("gpt2")
    changed = served.tensors["2.up"].clone()
    changed[3, 3] += 1
    keys = [
        mask_key(served.tensors | extra, served.plan.layout)
        for extra in ({}, {}, {"2.up": changed})
    ]
    assert keys[0] == keys[1] != keys[2]


def test_an_outlying_token_is_found(scratch_model):
    def plant(tensors):
        tensors["transformer.wte.weight"][77, 5] = 300
        return tensors

    rewrite_weights(scratch_model, plant)
    _, folded = load_folded(open_checkpoint(scratch_model), RunOptions())
    assert calibrating.outliers(folded, [[*TOKENS[:9], 77, *TOKENS[9:20], 77]], [0]) == {77: 2}


def test_a_layer_whose_range_is_too_wide_gets_the_baseline(model):
    folder, calibration = model("gpt2")
    content = json.loads(calibration.encode())
    content["blocks"][1]["mlp_norm"]["highest"] = 500 * content["blocks"][1]["mlp_norm"]["lowest"]
    content["blocks"][2]["shortfall"] = 20
    widened = type(calibration).model_validate(content)
    narrow = prepare(open_checkpoint(folder), ServeSettings(), RunOptions(), widened).plan.narrow()
    assert [i for i, chosen in enumerate(narrow["norm"]) if not chosen] == [3]
    assert not narrow["softmax"][2]


def test_a_padding_token_with_no_embedding_stays_in_range(model, owned):
    folder, served = model("llama")[0], owned("llama", protocol="baseline")
    assert not stock(folder).get_input_embeddings().weight[1].any()
    tokens, prefix = [1, *TOKENS[:2]], served.plan.prefix
    emulator = Emulator(kernels(), served.tensors)
    found = read_logits(feed(emulator, served.plan, [tokens], logits=True))
    assert not emulator.checksum.any()
    wanted = stock(folder)(torch.tensor([prefix + tokens])).logits[0, len(prefix) :]
    torch.testing.assert_close(found.log_softmax(1), wanted.log_softmax(1), atol=0.02, rtol=0)
