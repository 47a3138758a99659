from itertools import combinations, permutations

import choix
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal

from support import ROOT, tllm, write_rows
from tllm.ops.align.preferences import best_menu, predict_choice
from tllm.ops.align.preferences.choosing import draw
from tllm.ops.align.preferences.files import model_bytes
from tllm.ops.align.preferences.logit import bradley_terry, plackett_luce
from tllm.ops.align.preferences.moments import moments
from tllm.ops.align.preferences.orders import Counts, Orders
from tllm.ops.align.preferences.probit import Likelihood, Probit, both_below, log_likelihood
from tllm.ops.align.preferences.reading import Ranking, read_rankings

SIX = np.array(list(permutations(range(3))))
NO_PAIRS = np.empty((0, 2), int), np.empty(0)
# Those who like a like b, and those who like c like d.
CAMPS = Probit(np.array([0.3, 0.2, 0, -0.5]), np.kron(np.eye(2), [[1, 0.9], [0.9, 1]]))


def random_model(items, seed=0):
    chance = np.random.default_rng(seed)
    factors = chance.normal(size=(items, items))
    return Probit(chance.normal(size=items), factors @ factors.T + np.eye(items)).normalised()


def sampled(model, people, length, seed=0):
    chance = np.random.default_rng(seed)
    utilities = chance.multivariate_normal(model.means, model.covariance, people)
    shown = chance.random(utilities.shape).argsort(1)[:, :length]
    return np.take_along_axis(shown, np.take_along_axis(-utilities, shown, 1).argsort(1), 1)


def counted(orders, items):
    return Orders([Ranking(tuple(order), "") for order in orders.tolist()], range(items)).counts()


def test_probabilities_match_closed_forms_and_scipy():
    model = Probit(np.array([0.5, 0, -0.5]), np.array([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]))
    expected = [0.3955, 0.1717, 0.1930, 0.0496, 0.1242, 0.0659]
    assert np.exp(model.log_probabilities(SIX)) == pytest.approx(expected, abs=1e-4)
    assert np.exp(Probit(np.zeros(3), np.eye(3)).log_probabilities(SIX)) == pytest.approx(1 / 6)
    for a, b, r in ((0.3, -1.2, 0.7), (2, 1, -0.95), (0, 0, 0.4)):
        wanted = multivariate_normal(cov=[[1, r], [r, 1]], seed=0).cdf([a, b])
        assert both_below(*np.array([[a], [b], [r]], float)) == pytest.approx(wanted, abs=1e-5)


@given(st.integers(0, 1000), st.floats(0.1, 10), st.floats(-5, 5))
def test_orders_sum_to_one_whatever_the_shift_and_scale(seed, scale, shift):
    model = random_model(3, seed)
    moved = Probit(scale * model.means + shift, scale**2 * (model.covariance + 1))
    assert np.exp(moved.log_probabilities(SIX)).sum() == pytest.approx(1, abs=1e-5)
    assert moved.normalised().covariance == pytest.approx(model.covariance, abs=1e-9)


def test_the_gradients_are_the_likelihoods():
    model, triples = random_model(4), counted(sampled(CAMPS, 200, 3), 4)
    counts = Counts(4, triples.triples, triples.of_triples, np.array([[0, 2], [3, 1]]), np.ones(2))

    def value(flat):
        square = flat[4:].reshape(4, 4)
        return log_likelihood(Probit(flat[:4], (square + square.T) / 2), counts)[0]

    _, in_means, in_covariance = log_likelihood(model, counts)
    numeric = approx_fprime(np.r_[model.means, model.covariance.ravel()], value, 1e-7)
    assert np.r_[in_means, in_covariance.ravel()] == pytest.approx(numeric, abs=2e-3)


@pytest.mark.parametrize("estimate", [moments, Likelihood(8, None)], ids=["moments", "likelihood"])
def test_exact_probabilities_give_the_model_back(estimate):
    truth, triples = random_model(8), np.array(list(permutations(range(8), 3)))
    found = estimate(Counts(8, triples, 1e12 * np.exp(truth.log_probabilities(triples)), *NO_PAIRS))
    assert abs(found.covariance - truth.covariance).max() <= 1e-4
    assert abs(found.means - truth.means).max() <= 1e-4


def test_100_000_triples_give_the_covariance_within_a_tenth():
    truth = random_model(8)
    found = Likelihood(8, None)(counted(sampled(truth, 100_000, 3), 8))
    assert abs(found.covariance - truth.covariance).max() <= 0.1


def test_the_logits_match_choix():
    orders = sampled(random_model(5), 100, 3)
    pairs, counts = [p for order in orders for p in combinations(order, 2)], counted(orders, 5)
    wanted = choix.opt_rankings(5, orders.tolist(), alpha=0.5, tol=1e-9)
    assert plackett_luce(counts).means == pytest.approx(wanted, abs=1e-4)
    wanted = choix.opt_pairwise(5, pairs, alpha=0.5, tol=1e-9)
    assert bradley_terry(counts).means == pytest.approx(wanted, abs=1e-4)


def test_conditioning_matches_rejection_sampling():
    model, chance = random_model(5), np.random.default_rng(0)
    plain = chance.multivariate_normal(model.means, model.covariance, 400_000)
    kept = plain[(plain[:, 0] > plain[:, 1]) & (plain[:, 1] > plain[:, 2])]
    utilities, weights = draw(model, [[0, 1, 2]], 40_000, chance)
    assert weights @ utilities == pytest.approx(kept.mean(0), abs=0.03)


def named(orders):
    return [{"respondent": n, "ranking": ["abcd"[i] for i in row]} for n, row in enumerate(orders)]


def test_from_rankings_to_a_market(tmp_path):
    rankings, out = write_rows(tmp_path / "r.jsonl", named(sampled(CAMPS, 1500, 4))), tmp_path / "p"
    flags = ["--rankings", rankings, "--out", out, "--plot", tmp_path / "p.png", "--bootstrap", 30]
    fitted = tllm("align", "preferences", *flags)
    metrics, stored, truth = fitted.result["metrics"], load_file(out), CAMPS.normalised()
    assert metrics["items"] == list("abcd")
    assert stored["covariance"] == pytest.approx(truth.covariance, abs=0.1)
    assert metrics["covariance"] == stored["covariance"].tolist()
    low, high = stored["means_interval"]
    assert ((low < truth.means + 0.02) & (truth.means - 0.02 < high) & (high - low < 0.2)).all()
    assert metrics["loss_gain"] > 0.1
    piped = ["--preferences", "-"]
    choice = tllm("align", "preferences", "predict", *piped, "--known", "d,a", stdin=fitted.stdout)
    assert choice.result["metrics"]["choice"] == "c"
    menu = tllm("align", "preferences", "menu", *piped, "--size", 2, stdin=fitted.stdout).result
    assert (menu["metrics"]["menu"][1], menu["details"]["top_means"]) == ("c", ["a", "b"])
    tllm("align", "preferences", "types", "--preferences", out, "--out", tmp_path / "t.csv")
    market = tllm("simulate-market", "--scores", tmp_path / "t.csv").result
    assert len(market["details"]["weights"]) == 100


def test_a_menus_value_has_a_closed_form(tmp_path):
    (file := tmp_path / "p").write_bytes(
        model_bytes("ab", "likelihood", {"means": np.zeros(2), "covariance": np.eye(2)})
    )
    assert best_menu(file, 2).metrics["value"] == pytest.approx(np.pi**-0.5, abs=0.02)


def test_pairs_give_means_and_no_covariance(tmp_path):
    rankings = write_rows(tmp_path / "r.jsonl", named(sampled(CAMPS, 600, 2)))
    result = tllm("align", "preferences", "--rankings", rankings, "--out", tmp_path / "p").result
    assert (result["metrics"]["covariance"], np.argmin(result["metrics"]["means"])) == (None, 3)
    assert "Pairs alone" in result["warnings"][0]
    assert "covariance" not in load_file(tmp_path / "p")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.csv", "respondent,ranking\n1,b > a > c\n2,c > b > a\n"),
        ("r.csv", "Voter;Rank 1;Rank 2;Rank 3;Rank 4\n1;b;a;c;\n2;c;b;a;\n"),
        ("r.csv", "segment,a,b,c,remark\n1,-2,0,-5,fine\n2,1,2.5,3,\n"),
        (
            "r.soc",
            "".join(f"# ALTERNATIVE NAME {n}: {x}\n" for n, x in enumerate("abc", 1))
            + "1: 2,1,3\n1: 3,2,1\n",
        ),
    ],
)
def test_every_layout_reads_alike(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert ["".join(r.items) for r in read_rankings(tmp_path / name)] == ["bac", "cba"]


def test_tied_items_give_no_order(tmp_path):
    (tmp_path / "r.toc").write_text("2: 1,{2,3},4\n")
    counts = Orders(read_rankings(tmp_path / "r.toc"), "1234").counts()
    assert (counts.triples.tolist(), counts.of_triples.tolist()) == ([[0, 1, 3], [0, 2, 3]], [2, 2])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["abc", "aba"], ":2: 'a' is ranked twice"),
        (["abc", "cab", "de"], ":3: 'd' is never compared"),
    ],
)
def test_bad_rankings_are_named_by_row(tmp_path, rows, message):
    rankings = write_rows(tmp_path / "r.jsonl", [{"ranking": list(row)} for row in rows])
    ran = tllm("align", "preferences", "--rankings", rankings, "--out", tmp_path / "p")
    assert (ran.status, message in ran.stderr) == (2, True)


def test_the_first_format_still_opens():
    sample = ROOT / "tests/samples/v1/preferences.safetensors"
    assert predict_choice(sample, [["d", "a"]]).metrics["choice"] == "c"
    assert predict_choice(sample, among=["b", "c"]).metrics["choice"] == "b"


def test_a_score_table_needs_no_column_of_names(tmp_path):
    (tmp_path / "s.csv").write_text("a,b,c\n0.5,2,1\n3,2,1\n")
    assert [row.items for row in read_rankings(tmp_path / "s.csv")] == [tuple("bca"), tuple("abc")]
