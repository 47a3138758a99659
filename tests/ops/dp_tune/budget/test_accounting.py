import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from support import ROOT, tllm
from tllm.ops.core.errors import InputError
from tllm.ops.core.secure_random import SecureRandom
from tllm.ops.dp_tune import PrivacySettings, account
from tllm.ops.dp_tune.budget.accounting import (
    Charge,
    affordable,
    calibrate,
    spent,
    step_distribution,
)
from tllm.ops.dp_tune.budget.batch_size import Candidate, recommend
from tllm.ops.dp_tune.budget.ledger import LedgerEntry, locked, read_ledger
from tllm.ops.dp_tune.sgd.clip_bound import best_bound

STEP = LedgerEntry(run="r", sample_rate=0.1, noise_multiplier=4, private=True)
SAMPLE = ROOT / "tests/samples/v1/data.ledger"


def gaussian_epsilon(mu, delta=1e-5):
    def excess(e):
        return (
            stats.norm.cdf(mu / 2 - e / mu) - math.exp(e) * stats.norm.cdf(-mu / 2 - e / mu) - delta
        )

    return optimize.brentq(excess, 0, 100)


# From Microsoft's prv-accountant 0.2.0.
@pytest.mark.parametrize(
    ("rate", "steps", "noise", "delta", "epsilon"),
    [
        (0.01, 1000, 1.0, 1e-5, 1.8282),
        (0.004, 15000, 1.1, 1e-5, 2.2954),
        (0.1, 80, 4.0, 1e-5, 0.8740),
        (0.05, 200, 0.8, 1e-6, 8.8657),
        (1, 16, 8.0, 1e-5, 1.9931),
    ],
)
def test_reference_epsilons(rate, steps, noise, delta, epsilon):
    flags = ["--sample-rate", rate, "--steps", steps, "--noise-multiplier", noise, "--delta", delta]
    found = tllm("dp-tune", "account", *flags).result["metrics"]["epsilon"]
    assert found == pytest.approx(epsilon, abs=0.001)


@settings(max_examples=6)
@given(st.floats(3, 20), st.floats(3, 20), st.integers(1, 9))
def test_full_batches_compose_as_gaussians_do(first, second, steps):
    exact = gaussian_epsilon(math.hypot(math.sqrt(steps) / first, 1 / second))
    assert exact <= spent([Charge(1, first, steps), Charge(1, second, 1)], 1e-5) <= exact + 1e-3


@pytest.mark.parametrize(("rate", "noise"), [(1, 2.0), (0.9, 0.5), (0.2, 1.0), (1e-4, 30.0)])
def test_a_step_has_the_librarys_distribution(rate, noise):
    flags = {"sampling_prob": rate, "value_discretization_interval": 2e-3}
    ours, wanted = step_distribution(rate, noise, 2e-3), from_gaussian_mechanism(noise, **flags)
    for side in ("_pmf_remove", "_pmf_add"):  # either could hide behind the other
        first, second = (getattr(x, side).self_compose(7) for x in (ours, wanted))
        for delta in (1e-2, 1e-5, 1e-9):
            found = first.get_epsilon_for_delta(delta)
            assert found == pytest.approx(second.get_epsilon_for_delta(delta), abs=1e-5)


def test_calibration_just_meets_the_budget_after_earlier_spending():
    assert account(sample_rate=0.1, steps=80, epsilon=0.874).metrics["noise_multiplier"] == (
        pytest.approx(4, rel=0.003)
    )
    earlier = [Charge(1, 8, 16)]
    noise = calibrate(1, 9, 3, 1e-5, earlier)
    assert 2.99 < gaussian_epsilon(math.hypot(0.5, 3 / noise)) <= 3
    assert affordable(Charge(1, noise, 20), 3, 1e-5, earlier) == 9
    assert affordable(Charge(1, noise, 20), 2, 1e-5, earlier) == 0


def test_the_batch_rule():
    noises = {32: 1.3, 64: 1.12, 128: 1.09, 256: 1.0, 512: 0.5}  # cumulative
    table = [
        Candidate(size, 6400 // size, c / math.sqrt(6400 // size)) for size, c in noises.items()
    ]
    assert [recommend(table, fewest) for fewest in (20, 10, 999)] == [128, 512, 32]


def test_plan_gives_a_table_and_a_picture(tmp_path):
    flags = ["dp-tune", "plan", "--records", 500, "--epochs", 4, "--plot", tmp_path / "p.png"]
    result = tllm(*flags, "--epsilon", 1).result
    metrics, table = result["metrics"], result["details"]["batches"]
    assert [row["batch_size"] for row in table] == [100, 128, 256, 500]
    assert min(table, key=lambda row: row["step_noise"]) is table[-1]
    assert gaussian_epsilon(2 / table[-1]["noise_multiplier"]) == pytest.approx(1, abs=0.01)
    assert (metrics["steps"] >= 20, 0.99 < metrics["epsilon"] <= 1) == (True, True)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "--force" in tllm(*flags, "--epsilon", 1).stderr
    assert tllm("dp-tune", "--epsilon", 1, "plan", "--records", 5, "--epsilon", 1).status == 2


def test_delta_follows_n():
    deltas = [PrivacySettings(epsilon=1).delta_for(n) for n in (10, 10_000, 10_001, 10**6)]
    assert deltas == [1e-5, 1e-5, 1e-6, 1e-7]


@given(st.integers(0, 999), st.floats(0, 300))
def test_the_clipping_bound_matches_a_grid_search(seed, noise_energy):
    seeded = torch.Generator().manual_seed(seed)
    rows = (torch.randn(12, 5, generator=seeded) + 1).double() * torch.rand(12, 1, generator=seeded)

    def error(bound):
        clipped = rows * (bound / rows.norm(dim=1, keepdim=True)).clamp(max=1)
        return float((rows - clipped).sum(0).square().sum()) + noise_energy * bound**2

    best = min(map(error, torch.linspace(0, 8, 400).tolist()))
    assert error(best_bound(rows @ rows.T, 12, noise_energy)) <= best + 1e-6


def test_secure_numbers_have_their_distributions_and_do_not_repeat():
    source = SecureRandom("test")
    assert stats.kstest(source.uniform(100_000), "uniform").pvalue > 0.01
    normal = source.normal(200_000)
    assert stats.kstest(normal, "norm").pvalue > 0.01
    assert len(normal.unique()) == len(normal)
    assert abs(stats.pearsonr(normal[1:], normal[:-1]).statistic) < 0.01
    assert SecureRandom("a").normal(3).equal(SecureRandom("a").normal(3))
    draws = [(torch.manual_seed(0), SecureRandom().normal(3))[1] for _ in range(2)]
    assert not draws[0].equal(draws[1])


def test_a_ledger_cut_anywhere_keeps_every_whole_step_and_goes_on(tmp_path):
    ledger = read_ledger(path := tmp_path / "l", "record")
    ledger.charge(STEP)
    whole = len(path.read_bytes())
    ledger.charge(STEP)
    content = path.read_bytes()
    for size in range(whole, len(content) + 1):
        path.write_bytes(content[:size])
        read_ledger(path).charge(STEP)
        assert read_ledger(path).charges == [Charge(0.1, 4, 2 + (size == len(content)))]


def test_a_ledger_refuses_damage_and_a_second_writer(tmp_path):
    path, text = Path(shutil.copy(SAMPLE, tmp_path)), SAMPLE.read_text()
    with locked(path, "it"), pytest.raises(InputError, match="Another run"), locked(path, "it"):
        pass
    for damaged, message in [
        (text.replace("}\n{", "\n{").replace('"record"', '"record"}'), ":2: the ledger is damaged"),
        (text.rstrip().removesuffix("true}") + "7}", "damaged"),
        (text.replace('"format_version":1', '"format_version":2'), "newer"),
        ("", "not a privacy ledger"),
        (json.dumps({"text": "a row"}), "not a privacy ledger"),
    ]:
        path.write_text(damaged)
        with pytest.raises(InputError, match=message):
            read_ledger(path, "record")


def test_the_version_1_ledger_still_adds_up():
    found = tllm("dp-tune", "account", "--ledger", SAMPLE).result["metrics"]
    assert (found["steps"], found["epsilon"]) == (4, pytest.approx(1.9931, abs=1e-3))


def test_a_version_1_statement_travels_with_its_checkpoint(data, tmp_path):
    sample, out = SAMPLE.with_name("private"), tmp_path / "later"
    flags = ["--base", SAMPLE.with_name("base"), "--data", data / "forget.jsonl", "--steps", 2]
    assert tllm("align", "sft", "--model", sample, "--out", out, *flags).status == 0
    name = "tllm/1-dp-tune/privacy.json"
    assert (out / name).read_text() == (sample / name).read_text()
    (claim,) = json.loads((out / "tllm.json").read_text())["steps"][0]["claims"]
    assert (
        claim["value"] == json.loads((out / name).read_text())["epsilon"] == pytest.approx(3, 1e-3)
    )
