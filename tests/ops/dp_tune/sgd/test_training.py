import json
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, pipeline

from support import (
    FORGET,
    RETAIN,
    examples_of,
    make_tokenizer,
    stock,
    stock_log_probs,
    tllm,
    two_ranks,
    weights,
    write_rows,
)
from tllm.ops.core.options import RunOptions
from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.core.text.seed_prompts import TEXT_STARTS
from tllm.ops.core.training.job import open_job
from tllm.ops.core.training.parameters import unfreeze
from tllm.ops.dp_tune import PrivacySettings
from tllm.ops.dp_tune.budget.accounting import Charge, spent
from tllm.ops.dp_tune.budget.ledger import read_ledger
from tllm.ops.dp_tune.data import read_units
from tllm.ops.dp_tune.settings import CLIP
from tllm.ops.dp_tune.sgd import causal
from tllm.ops.dp_tune.sgd.clip_bound import best_bound, is_drowned
from tllm.ops.dp_tune.sgd.mechanism import Mechanism, clip_factors
from tllm.ops.dp_tune.sgd.per_sample_model import PerSampleGradModel, row_norms
from tllm.ops.dp_tune.sgd.tasks import default_bound, make_private_model, training_plan

LONG = {"text": " ".join(TEXT_STARTS[:9])}  # several windows
ROWS = [*FORGET, *RETAIN, LONG]
OWNED = [row | {"Owner": "abc"[index % 3]} for index, row in enumerate(ROWS)]
SEEDED = "--not-private-seeded-noise"


def labelled(count, seed):
    words = {"moss": "green", "music": "harp", "city": "Paris"}
    chosen = random.Random(seed)
    return [
        {"text": f"{chosen.choice(TEXT_STARTS[-7:])} {i} {word} {word}", "label": label}
        for i in range(1000 * seed, 1000 * seed + count)
        for label, word in [chosen.choice(list(words.items()))]
    ]


def private_model_of(model, rows, user=None, labels=(), **settings):
    training = PrivacySettings(epsilon=1, window=16, **settings).training
    flags = {"options": RunOptions(), "force": False, "resume": False, "encoders": True}
    job = open_job(model, model.parent / "unused", (), training, **flags)
    plan = training_plan(job, 1, 1)
    private_model = make_private_model(job, plan, labels)
    private_model.load(read_units(rows, user))
    if not settings.get("full"):  # LoRA and the head start at zero, which would hide mistakes
        torch.manual_seed(0)
        for weight in private_model.weights:
            weight.normal_(std=0.1)
    return private_model, job, plan


def all_gradients(private_model, count):
    found = [
        (u, g)
        for units, rows in private_model.gradients(range(count))
        for u, g in zip(units, rows, strict=True)
    ]
    assert sorted(unit for unit, _ in found) == list(range(count))
    return torch.stack([gradient for _, gradient in sorted(found, key=lambda pair: pair[0])])


def stock_twin(private_model, job, plan):
    net = stock(job.checkpoint.folder).requires_grad_(False)
    unfreeze(net, job.checkpoint.architecture, plan, 0)
    tuned = [parameter for parameter in net.parameters() if parameter.requires_grad]
    for parameter, weight in zip(tuned, private_model.weights, strict=True):
        parameter.data.copy_(weight)
    return net, tuned


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("llama", {"micro_batch_tokens": 20}),
        ("opt", {"micro_batch_tokens": 50}),
        ("gemma2", {"lora_targets": "q_proj,down_proj"}),
        ("gpt2", {"full": True}),
    ],
)
def test_gradients_match_a_loop_over_records_and_users_average_theirs(tiny, family, settings):
    private_model, job, plan = private_model_of(tiny(family), ROWS, **settings)
    net, tuned = stock_twin(private_model, job, plan)
    words, expected = causal.private_formatter(job.checkpoint, None, 16), []
    for unit in read_units(ROWS):
        logs = [stock_log_probs(net, e) for e in causal.all_examples(words, [unit])]
        parts = torch.autograd.grad(-torch.cat(logs).mean(), tuned)
        expected.append(torch.cat([part.flatten() for part in parts]))
    assert len(logs) > 2
    expected = torch.stack(expected)
    assert_close(all_gradients(private_model, len(ROWS)), expected, atol=1e-5, rtol=1e-4)
    private_model.load(read_units(OWNED, "owner"))
    by_user = torch.stack([expected[first::3].mean(0) for first in range(3)])
    assert_close(all_gradients(private_model, 3), by_user, atol=1e-5, rtol=1e-4)
    plain = private_model.clipped_sum([0, 1, 2], clip_factors(1e6)) * 1e6
    assert_close(plain, by_user.sum(0), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_gradients_match_opacus(tiny):
    from opacus import GradSampleModule

    rows = [{"text": f"It is {word}"} for word in ("green", "Rome", "harp")]
    private_model, job, plan = private_model_of(tiny(), rows)
    net, tuned = stock_twin(private_model, job, plan)
    wrapped = GradSampleModule(net.train(), loss_reduction="sum", strict=False)
    for module in net.modules():
        module.p = 0.0
    ids = torch.tensor([e.tokens for e in examples_of(tiny(), rows, closed=True)])
    losses = torch.nn.functional.cross_entropy(
        wrapped(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none"
    )
    losses.mean(1).sum().backward()
    expected = torch.cat([parameter.grad_sample.flatten(1) for parameter in tuned], 1)
    assert_close(all_gradients(private_model, 3), expected, atol=1e-5, rtol=1e-4)


class Fixed(PerSampleGradModel):
    """Its gradients are given."""

    load = score = save = default_rate = None

    def __init__(self, rows):
        self.rows, self.weights = rows, [torch.zeros(rows.shape[1])]

    def gradients(self, units):
        yield list(units), self.rows[list(units)]


@given(st.lists(st.floats(width=32), min_size=3, max_size=3), st.sampled_from([None, 1e-3, 1, 50]))
def test_any_added_record_moves_the_sum_by_at_most_one(extra, bound):
    private_model = Fixed(torch.tensor([[3.0, 4, 0], [0, 1e-9, 0], extra]))
    without, added = (private_model.clipped_sum(range(n), clip_factors(bound)) for n in (2, 3))
    assert (added - without).norm() <= 1
    if bound == 1:
        assert_close(without, torch.tensor([0.6, 0.8, 0]), atol=1e-4, rtol=0)


def test_long_norms_are_not_underestimated():
    rows = torch.rand(1, 2**23, generator=torch.Generator().manual_seed(0))
    assert row_norms(rows).item() == pytest.approx(rows.double().norm().item(), rel=2e-6)


def test_batches_are_poisson_and_empty_ones_get_noise_and_a_charge():
    charges = []
    mechanism = Mechanism(40, 2, 3.0, SecureRandom("test"), lambda: charges.append(1), 9)
    sizes = [len(mechanism.sample()) for _ in range(4000)]
    assert stats.tmean(sizes) == pytest.approx(2, abs=0.07)
    assert sizes.count(0) / 4000 == pytest.approx(0.95**40, abs=0.02)
    mechanism.sample = list
    noise = mechanism.noisy_mean(Fixed(torch.ones(40, 20_000)), clip_factors(1))
    assert stats.kstest(noise, "norm", args=(0, 3 / 2)).pvalue > 0.01
    assert (charges, mechanism.steps_left) == ([1], 8)


def test_a_record_that_gives_nan_costs_its_neighbours_nothing(tiny):
    rows = [{"text": f"It is {word}"} for word in ("green", "Rome", "harp")]
    private_model, *_ = private_model_of(tiny("llama"), rows)
    others = private_model.clipped_sum([0, 2], clip_factors(1))
    poisoned = examples_of(tiny("llama"), rows)[1].tokens[-1]
    private_model._model.net.get_input_embeddings().weight.data[poisoned] = torch.nan
    assert_close(private_model.clipped_sum([0, 1, 2], clip_factors(1)), others)


@pytest.fixture
def tune(tiny, tmp_path):
    data = write_rows(tmp_path / "private.jsonl", OWNED)

    def run(*flags, out="out", epsilon=2, launch=tllm):
        sizes = ["--batch-size", 2, "--epochs", 2, "--epsilon", epsilon]
        return launch(
            "dp-tune", "--model", tiny(), "--data", data, "--out", tmp_path / out, *sizes, *flags
        )

    return run


def test_a_run_states_its_guarantee_and_shows_nothing_else_of_the_data(tune, tiny, tmp_path):
    ran = tune("--eval-data", write_rows(tmp_path / "public.jsonl", [{"text": TEXT_STARTS[0]}]))
    metrics, out = ran.result["metrics"], tmp_path / "out"
    stated = json.loads(Path(ran.result["details"]["statement"]).read_text())
    assert (stated["unit"], stated["sample_rate"], stated["steps"]) == ("record", 0.2, 10)
    assert (
        1.99 < metrics["epsilon"] == spent([Charge(0.2, stated["noise_multiplier"], 10)], 1e-5) <= 2
    )
    (claim,) = json.loads((out / "tllm.json").read_text())["steps"][0]["claims"]
    assert (claim["check"], claim["value"]) == ("dp.epsilon", metrics["epsilon"])
    (example,) = examples_of(out, [{"text": TEXT_STARTS[0]}], closed=True)
    assert metrics["eval_loss"] == pytest.approx(
        -stock_log_probs(stock(out), example).mean().item(), 1e-4
    )

    def shown(ran):
        """All that is published, but for the weights, the times and the ledger's random id."""
        remarks = [line for line in ran.stderr.splitlines() if "Loading weights" not in line]
        lineage = json.loads((out / "tllm.json").read_text())
        lineage["steps"][0] |= {"id": None, "created": None, "weights_after": None}
        lineage["steps"][0]["wording"]["date"] = None
        lineage["checksums"] = list(lineage["checksums"])  # of files that are compared here
        result = ran.result | {"seconds": None, "metrics": ran.result["metrics"] | {"eval_loss": 0}}
        text = json.dumps([lineage, result, remarks, [p.read_text() for p in out.glob("tllm/*/*")]])
        return text.replace(ran.result["details"]["privacy"]["ledger_id"], "")

    first, before = shown(ran), weights(out)
    (tmp_path / "private.jsonl.ledger").unlink()
    others = [{"prompt": text, "response": text * 2, "Owner": "d"} for text in TEXT_STARTS[9:19]]
    write_rows(tmp_path / "private.jsonl", others)
    assert shown(tune("--eval-data", tmp_path / "public.jsonl", "--force")) == first
    assert before.keys() == weights(tiny()).keys()


def test_only_the_test_flag_makes_runs_repeat_and_micro_batches_change_nothing(
    tune, tmp_path, elsewhere
):
    def run(name, *flags):
        elsewhere()
        result = tune("--ledger", tmp_path / f"{name}.ledger", "--adapter", *flags, out=name).result
        return result, weights(tmp_path / name)

    (_, first), (_, second) = run("a", "--seed", 1), run("b", "--seed", 1)
    assert not any(first[name].allclose(second[name]) for name in first)
    (result, first), (_, second) = run("c", SEEDED), run("d", SEEDED, "--micro-batch-tokens", 8)
    assert_close(first, second, atol=1e-5, rtol=0)
    assert (result["metrics"]["epsilon"], result["details"]["privacy"]["private"]) == (None, False)
    assert "NOT PRIVATE" in result["warnings"][0]
    assert json.loads((tmp_path / "c/tllm.json").read_text())["steps"][0]["claims"] == []


def test_two_ranks_add_the_noise_once(tune, tmp_path, elsewhere):
    alone = tune(SEEDED, "--ledger", tmp_path / "a.ledger", out="a")
    elsewhere()
    shared = tune(SEEDED, "--ledger", tmp_path / "b.ledger", out="b", launch=two_ranks)
    assert shared.status == 0, shared.stderr
    assert (
        shared.result["details"]["privacy"]["charges"]
        == alone.result["details"]["privacy"]["charges"]
    )
    assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"), atol=1e-5, rtol=0)


def test_runs_compose_until_the_budget_is_spent(tune, tmp_path):
    first = tune("--user-field", "owner", epsilon=1).result
    assert (first["details"]["privacy"]["unit"], first["metrics"]["sample_rate"]) == ("user", 2 / 3)
    again = tune("--user-field", "owner", "--force", epsilon=1)
    assert (again.status, "budget is spent" in again.stderr) == (2, True)
    second = tune("--user-field", "owner", out="second").result["metrics"]
    charges = [Charge(2 / 3, m["noise_multiplier"], 3) for m in (first["metrics"], second)]
    assert 1.99 < second["epsilon"] == spent(charges, 1e-5) <= 2
    assert "protects each user" in tune(out="third", epsilon=9).stderr


@pytest.mark.parametrize(("error", "steps"), [(KeyboardInterrupt, 9), (SystemExit, 6)])
def test_an_interrupted_run_is_never_refunded(tune, tmp_path, monkeypatch, elsewhere, error, steps):
    """Ctrl-C in the fourth step loses that step. A kill loses all four."""
    calls, clipped_sum, ledger = (
        [],
        PerSampleGradModel.clipped_sum,
        tmp_path / "private.jsonl.ledger",
    )

    def failing(*arguments):
        calls.append(len(read_ledger(ledger).entries))
        if len(calls) == 4:
            raise error(9)
        return clipped_sum(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(PerSampleGradModel, "clipped_sum", failing)
        assert tune().status in {9, 130}
    assert calls == [1, 2, 3, 4]
    if error is KeyboardInterrupt:
        elsewhere()  # where nothing but the ledger knows of those steps
        ledger.rename(tmp_path / "lost")
        assert "lacks steps" in tune("--resume", "--ledger", tmp_path / "blank").stderr
        (tmp_path / "lost").rename(ledger)
    result = tune("--resume").result
    assert (result["metrics"]["steps"], len(read_ledger(ledger).entries)) == (steps, 10)
    assert 1.99 < result["metrics"]["epsilon"] <= 2
    assert "charged again" in result["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epsilon", 0], "--epsilon must be"),
        (["--epsilon", "nan"], "--epsilon must be"),
        (["--delta", 0.1], "not below 1/N"),
        (["--batch-size", 11], "more than the 10 records"),
        (["--user-field", "who"], "'who' is missing"),
        (["--eval-data", "private.jsonl"], "is in --data too"),
        (["--proxy", "private.jsonl"], "is in --data too"),
        (["--lr", 1, "--lr", 2], "Add --eval-data"),
        (["--ledger", "out/l"], "outside --out"),
        (["--ledger", "private.jsonl"], "not a privacy ledger"),
        (["--lora-targets", "nope"], "no layer is named"),
        (["--full", "--adapter"], "--full"),
    ],
)
def test_bad_input_spends_nothing(tune, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    ran = tune(*flags)
    assert (ran.status, message in ran.stderr) == (2, True), ran.stderr
    assert not {"out", "private.jsonl.ledger"} & {path.name for path in tmp_path.iterdir()}


def test_a_layer_that_mixes_records_is_refused(tune, tmp_path, monkeypatch):
    load = causal.load_for_training

    def with_batch_norm(*arguments):
        model = load(*arguments)
        model.blocks[1].register_forward_hook(lambda _, i, out: out - out.mean(1, keepdim=True))
        return model

    monkeypatch.setattr(causal, "load_for_training", with_batch_norm)
    ran = tune()
    assert (ran.status, "mixes the records" in ran.stderr) == (2, True)
    assert not (tmp_path / "private.jsonl.ledger").exists()


def encoder(folder, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        family,
        vocab_size=408,
        intermediate_size=64,
        max_position_embeddings=40,
        pad_token_id=1,
        **sizes,
    )
    torch.manual_seed(0)
    (AutoModel if family == "bert" else AutoModelForMaskedLM).from_config(config).save_pretrained(
        folder
    )
    make_tokenizer(bos=True).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "gpt2", "llama"])
def test_a_saved_classifier_ranks_labels_as_the_trained_head_does(tiny, tmp_path, family):
    model = encoder(tmp_path / "m", family) if "bert" in family else tiny(family)
    rows, labels = labelled(12, 0), ["moss", "music", "city"]
    private_model, *_ = private_model_of(model, rows, labels=labels)
    (tmp_path / "out").mkdir()
    private_model.save(tmp_path / "out")
    classify = pipeline(
        "text-classification", tmp_path / "out", top_k=None, function_to_apply="none"
    )
    for row, expected in zip(
        rows, private_model._features @ private_model.weights[0].T, strict=True
    ):
        scores = {found["label"]: found["score"] for found in classify(row["text"])[0]}
        logits = torch.tensor([scores[label] for label in labels])
        assert_close(logits / logits.norm(), expected / expected.norm(), atol=5e-3, rtol=0)


def test_the_heads_fast_sum_matches_autograd(tmp_path):
    rows = [row | {"user": max(i, 3)} for i, row in enumerate(labelled(8, 0))]
    private_model, *_ = private_model_of(
        encoder(tmp_path / "m", "bert"), rows, "user", ["moss", "music", "city"]
    )
    head, expected = private_model.weights[0].clone().requires_grad_(), 0
    for own in ([0, 1, 2, 3], [4], [5], [6], [7]):
        logits = private_model._features[own] @ head.T
        loss = torch.nn.functional.cross_entropy(logits, private_model._targets[own])
        (gradient,) = torch.autograd.grad(loss, head)
        expected += gradient.flatten() / gradient.norm().clamp(min=0.8)
    assert_close(
        private_model.clipped_sum(range(5), clip_factors(0.8)), expected, atol=1e-4, rtol=0
    )


def test_a_search_is_charged_for_every_trial_and_a_proxy_sets_the_clip(tmp_path):
    model = encoder(tmp_path / "m", "bert")
    files = [
        write_rows(tmp_path / f"{s}.jsonl", labelled(n, s)) for s, n in enumerate((300, 60, 80))
    ]
    shared = ["--model", model, "--proxy", files[2], "--epsilon", 4]
    flags = [
        "--data",
        files[0],
        "--eval-data",
        files[1],
        "--lr",
        1e-9,
        "--lr",
        0.5,
        "--batch-size",
        150,
    ]
    result = tllm("dp-tune", *shared, *flags, "--out", tmp_path / "out", SEEDED).result
    trials, (charge,) = result["details"]["trials"], result["details"]["privacy"]["charges"]
    assert (charge["steps"], result["metrics"]["steps"]) == (64, 32)
    assert 3.98 < spent([Charge(**charge)], 1e-5) <= 4
    best = min(trial["public_score"] for trial in trials)
    assert result["metrics"]["eval_accuracy"] == pytest.approx(1 - best, abs=1e-6)
    assert best < 0.1
    assert tllm("inspect", tmp_path / "out").result["details"]["lineage"][0]["command"] == "dp-tune"
    assert "is a classifier" in tllm("generate", "Hi", "--model", tmp_path / "out").stderr
    planned = tllm(
        "dp-tune", "plan", "--records", 300, *shared, "--plot", tmp_path / "p.png"
    ).result
    norms, kept = planned["details"]["gradient_norms"], planned["details"]["class_weights"]
    assert 0 < planned["metrics"]["clip"] <= 2**0.5 >= norms["p95"] >= norms["p5"] > 0
    assert (list(kept), all(0 < w <= 1 for w in kept.values())) == (["city", "moss", "music"], True)
    assert norms["p5"] / 10 < trials[0]["clip"] == trials[1]["clip"] <= 2**0.5  # not the default
    private = tllm("dp-tune", "plan", "--records", 300, "--epsilon", 4, "--proxy", files[0])
    assert "marks this data as private" in private.stderr


def test_the_default_bound_falls_as_the_noise_rises_and_the_study_leaves_no_trace(tiny):
    private_model, job, _ = private_model_of(tiny(), ROWS)
    start, plan = [w.clone() for w in private_model.weights], training_plan(job, 20, 4096)
    loose, tight, drowned = (default_bound(private_model, plan, noise) for noise in (0.1, 30, 1e4))
    assert loose > 2 * tight > 0
    assert drowned == CLIP
    assert_close(private_model.weights, start, atol=0, rtol=0)


@given(st.integers(0, 99), st.integers(2, 500))
def test_a_bound_that_is_called_drowned_is_tiny_whatever_the_gradients(seed, batch):
    rows = 3 + torch.randn(8, 5, generator=torch.Generator().manual_seed(seed))
    assert is_drowned(batch, energy := 101 * batch**2)
    assert not is_drowned(batch, 99 * batch**2)
    assert best_bound(rows @ rows.T, batch, energy) < 0.01 * rows.norm(dim=1).mean()
