import json
from dataclasses import replace
from fractions import Fraction
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import FORGET, examples_of, load, stock, stock_log_probs, tllm, write_rows
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.core.training.trainable import TrainableModel
from tllm.ops.market import MarketSettings, simulate_market, solving
from tllm.ops.market.entering import Entering, Stakes
from tllm.ops.market.game import Game
from tllm.ops.market.measuring import Ruler
from tllm.ops.market.reporting import figures, platforms
from tllm.ops.market.settings import EntrySettings
from tllm.ops.market.solving import solve

A = [(0.9, 0.3), (0.4, 0.8)]
CYCLE = [(0.9, 0.6, 0.3), (0.3, 0.9, 0.6), (0.6, 0.3, 0.9)]


def rows_of(table):
    return [
        {"model": f"m{n}"} | {f"t{k}": score for k, score in enumerate(row)}
        for n, row in enumerate(table, 1)
    ]


@pytest.mark.parametrize(
    ("table", "weights", "chosen", "payoffs", "optimum", "structure"),
    [
        (A, None, ["m1", "m2"], [0.45, 0.40], 0.85, "differentiated"),
        (A, "0.8,0.2", ["m1", "m1"], [0.39, 0.39], 0.88, "homogeneous"),
        ([*A, (0.91, 0.75)], None, ["m3", "m3"], [0.415, 0.415], 0.855, "homogeneous"),
        (CYCLE, None, None, [], 0.80, "cycling"),
        ([(0.6, 0.8), (0.1, 0.81)], None, ["m1", "m2"], [0.30, 0.405], 0.705, "differentiated"),
    ],
)
def test_markets_worked_by_hand(table, weights, chosen, payoffs, optimum, structure):
    result = simulate_market(rows_of(table), settings=MarketSettings(weights=weights))
    assert result.metrics["equilibria"] == ([chosen] if chosen else [])
    assert [row["payoff"] for row in result.details["platforms"]] == pytest.approx(payoffs)
    assert result.metrics["optimum"] == pytest.approx(optimum)
    assert result.details["structure"] == structure
    if chosen:
        assert result.metrics["welfare"] == pytest.approx(sum(payoffs))
        assert result.metrics["hhi_platforms"] == pytest.approx(0.5)
        assert result.metrics["hhi_models"] == pytest.approx(1 / len(set(chosen)))
        assert structure in result.details["explanation"]
    else:
        steps = [step["models"] for step in result.details["cycle"]]
        moves = zip(steps, steps[1:] + steps[:1], strict=True)
        assert [sum(a != b for a, b in zip(*move, strict=True)) for move in moves] == [1] * 6


@st.composite
def games(draw):
    """Few values, so that ties are common."""
    models, types = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    row = st.lists(st.integers(0, 5), min_size=types, max_size=types)
    scores = np.array(draw(st.lists(row, min_size=models, max_size=models))) / 10
    sizes = np.array(draw(st.lists(st.integers(1, 4), min_size=types, max_size=types)))
    names = [list(map(str, range(count))) for count in (models, types)]
    temperature = draw(st.sampled_from([0, 0, 0.1]))
    return Game(*names, scores, sizes / sizes.sum(), draw(st.integers(1, 4)), temperature)


def slow_payoff(game, profile, who):
    total = 0
    for weight, column in zip(game.weights, game.scores.T, strict=True):
        own = [Fraction(column[model]).limit_denominator(100) for model in profile]
        pulls = [
            np.exp(float(s) / game.temperature) if game.temperature else s == max(own) for s in own
        ]
        total += Fraction(weight).limit_denominator(100) * own[who] * pulls[who] / sum(pulls)
    return total


@given(games())
def test_enumeration_matches_brute_force(game):
    models, seats = range(len(game.models)), range(game.platforms)
    payoffs = {
        p: [slow_payoff(game, p, i) for i in seats] for p in product(models, repeat=len(seats))
    }
    stable = {
        tuple(sorted(p))
        for p, own in payoffs.items()
        if all(payoffs[*p[:i], m, *p[i + 1 :]][i] <= own[i] + 1e-12 for i in seats for m in models)
    }
    solution = solve(game)
    assert sorted(solution.equilibria) == sorted(stable)
    best = float(max(map(sum, payoffs.values())))
    assert figures(game, solution.optimum)["welfare"] == pytest.approx(best)
    assert bool(solution.cycle) != bool(stable)
    for profile in stable:
        parts = [row["average"] + row["local_advantage"] for row in platforms(game, profile)]
        assert parts == pytest.approx([len(seats) * float(u) for u in payoffs[profile]])
        assert game.temperature or sum(payoffs[profile]) >= best / 2 - 1e-12


def test_a_large_game_says_that_it_was_not_exhaustive(monkeypatch):
    rows = rows_of(np.random.default_rng(3).random((6, 3)).tolist())
    whole = simulate_market(rows)
    monkeypatch.setattr(solving, "MOST_WORK", 1)
    part = simulate_market(rows)
    assert part.metrics["equilibria"]
    assert all(found in whole.metrics["equilibria"] for found in part.metrics["equilibria"])
    assert "not exhaustive" in part.warnings[0]


def test_a_spreadsheets_table_gives_the_clean_result(tmp_path):
    table = tmp_path / "scores.csv"
    table.write_text(
        "Model;Maker;Size;Code;Law\r\nm1;Orrin;7000;90%;30,0 %\r\nm2;Quill;125;0,4;0,8\r\n\r\n",
        encoding="utf-8-sig",
    )
    ran = tllm("simulate-market", "--scores", table, "--types", "code,law")
    assert ran.result["metrics"] == simulate_market(rows_of(A)).metrics
    assert "'Size' is on a far larger scale" in tllm("simulate-market", "--scores", table).stderr


def test_a_total_is_no_model_and_scores_are_no_names():
    ran = tllm("simulate-market", "--scores", "-", stdin="m,a,b\nx,1,0\ny,0,1\nTotal,1,1\n")
    assert (ran.result["metrics"]["equilibria"], ":4:" in ran.stderr) == ([["x", "y"]], True)
    ran = tllm("simulate-market", "--scores", "-", stdin="a,b\n0.5,0\n0.1,1\n")
    assert (ran.status, "'model' is missing" in ran.stderr) == (2, True)


def test_bad_rows_are_all_named():
    table = "model,a,b\nx,1,2\ny,-1,2\nz,,2\nx,1,1\nw,one,1\n"
    ran = tllm("simulate-market", "--scores", "-", stdin=table)
    assert ran.status == 2
    for words in (
        ":3: the score for 'a' is -1",
        ":4: the score for 'a' is missing",
        ":5: the name",
        ":6:",
    ):
        assert words in ran.stderr


def test_the_sweep_flags_an_arrival_that_lowers_welfare(tmp_path):
    table = write_rows(tmp_path / "s.jsonl", rows_of([*A, (0.91, 0.75)]))
    ran = tllm("simulate-market", "--scores", table, "--sweep", "1,2", "--plot", tmp_path / "p.png")
    flagged = [
        (r["platforms"], r["arrival"])
        for r in ran.result["details"]["sweep"]
        if r["lowers_welfare"]
    ]
    assert flagged == [(2, "m3")]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_the_entry_slopes_are_autograds():
    weights, best, scores = np.array([[0.2, 0.3, 0.5], [0.1, 0.3, 0.2], [0.15, 0.2, 0.2]])
    logs, unit = torch.tensor(scores).log().requires_grad_(), weights @ best
    adoption = torch.sigmoid(4 * (logs.exp() - torch.tensor(best)) / unit)
    (objective := torch.tensor(weights) @ (adoption * logs.exp()) / unit).backward()
    assert Stakes(weights, best).objective(scores) == pytest.approx(objective.item())
    assert Stakes(weights, best).slopes(scores) == pytest.approx(logs.grad.numpy())


def test_an_entrant_descends_its_task_loss_less_the_entry_objective(tiny):
    """With one row of each type, a batch of two is the whole mixture."""
    examples, net = examples_of(tiny(), FORGET[:2]), stock(tiny())
    method = SimpleNamespace(
        examples=[[e] for e in examples],
        entry=EntrySettings(pull=3).settled(),
        ruler=Ruler("token", 9),
    )
    plan, best = replace(TrainPlan.constant(1, 1e-3), batch_size=2), torch.tensor([0.001, 0.003])
    trainable, stakes = TrainableModel(load(tiny()), plan, 0), Stakes(np.full(2, 0.5), best.numpy())
    gradient, _ = Entering(trainable, method, stakes, plan, 0).gradient(0)
    logs = torch.stack([stock_log_probs(net, example).mean() for example in examples])
    scores, unit = logs.exp(), best.mean()
    objective = (torch.sigmoid(4 * (scores - best) / unit) * scores).mean() / unit
    wanted = torch.autograd.grad(-logs.mean() - 3 * objective, list(net.parameters()))
    torch.testing.assert_close(list(gradient), list(wanted), atol=1e-4, rtol=1e-3)


def test_measured_scores_are_stock_transformers(tiny, taught, data):
    flags = [f"--data={name}={data / name}.jsonl" for name in ("forget", "holdout")]
    result = tllm("simulate-market", "--model", tiny(), "--model", taught, *flags).result
    rows = examples_of(taught, data / "forget.jsonl")
    logs = torch.cat([stock_log_probs(stock(taught), row) for row in rows])
    assert result["details"]["scores"][1]["forget"] == pytest.approx(logs.mean().exp().item(), 1e-4)
    assert result["metrics"]["equilibria"] == [[str(taught)] * 2]


@pytest.mark.parametrize("scheme", ["gradient", None, "mixture"])
def test_an_entrant_goes_for_the_users_that_it_can_win(tiny, taught, data, tmp_path, scheme):
    free = write_rows(tmp_path / "free.jsonl", [{"text": "harp " * n} for n in range(20, 30)])
    flags = ["--data", f"held={data / 'both.jsonl'}", "--data", f"free={free}"]
    flags += ["--scheme", scheme] if scheme else []  # the default resamples
    flags += ["--model", tiny("llama"), "--incumbent", taught, "--steps", 20, "--lr", 0.01]
    result = tllm("simulate-market", "enter", *flags, "--out", tmp_path / "out").result
    metrics = result["metrics"]
    assert metrics["objective"] > metrics["objective_before"]
    assert metrics["equilibria"] == [[str(taught), "entrant"]]
    assert metrics["welfare"] > metrics["welfare_before"]
    with open(result["details"]["log"]) as log:  # noqa: PTH123
        held, won = np.sum([json.loads(line)["rows"] for line in log], 0)
    assert won > 3 * held if scheme is None else won == held
