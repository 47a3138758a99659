"""Similarity and transfer against slow references, planted relations and null logs."""

from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers import AutoTokenizer

from support import stock, stock_answer, tllm, write_rows
from tllm.ops.align import distillation
from tllm.ops.core.models import similarity
from tllm.ops.core.models import similarity as core
from tllm.ops.core.text.seed_prompts import TEXT_STARTS
from tllm.ops.core.uncertainty import auroc
from tllm.ops.fingerprint.association import mantel
from tllm.ops.fingerprint.matrices import shuffled


def gaussian(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def edges(states, k):
    cosine = torch.nn.functional.cosine_similarity
    return {
        (i, j)
        for i, x in enumerate(states)
        for j in sorted(set(range(len(states))) - {i}, key=lambda j: -cosine(x, states[j], 0))[:k]
    }


def slow_jaccard(first, second, k):
    a, b = edges(first, k), edges(second, k)
    return len(a & b) / len(a | b)


@given(st.integers(0, 999), st.integers(1, 11))
def test_jaccard_is_that_of_edge_sets_and_ignores_rotation_and_scale(seed, k):
    x, y = gaussian(12, 5, seed=seed), gaussian(12, 3, seed=seed + 1)
    a, b = core.neighbours(x, k), core.neighbours(y, k)
    assert core.jaccard(a, b) == core.jaccard(b, a) == pytest.approx(slow_jaccard(x, y, k))
    turned = 7 * x @ torch.linalg.qr(gaussian(5, 5))[0]
    assert core.jaccard(a, core.neighbours(turned, k)) == 1
    assert core.cka(x, turned + 3) == pytest.approx(1)
    order = torch.randperm(12, generator=torch.Generator().manual_seed(seed))
    assert torch.equal(shuffled(a, order), core.neighbours(x[order], k))


def test_chance_overlap_and_cka_from_gram_matrices():
    x, y = gaussian(1100, 16), gaussian(1100, 24, seed=1)
    found = core.overlap(core.neighbours(x, 50), core.neighbours(y, 50))
    assert found == pytest.approx(50 / 1099, rel=0.1)
    centring = torch.eye(40).double() - 1 / 40
    a, b = (centring @ z[:40] @ z[:40].T @ centring for z in (x, y))
    assert core.cka(x[:40], y[:40]) == pytest.approx(float((a * b).sum() / a.norm() / b.norm()))


@pytest.fixture
def prompts(tmp_path):
    return write_rows(
        tmp_path / "p.jsonl", [{"prompt": text} for text in (*TEXT_STARTS, TEXT_STARTS[0])]
    )


def stock_states(folder, texts, suffix="\nAnswer:"):
    tokenizer, net = AutoTokenizer.from_pretrained(folder), stock(folder)
    inputs = (tokenizer(text + suffix, return_tensors="pt") for text in texts)
    with torch.no_grad():
        return [net(**x, output_hidden_states=True).hidden_states[3][0, -1] for x in inputs]


def test_the_command_matches_stock_states_and_reuses_them(tiny, prompts, tmp_path, monkeypatch):
    models = [tiny(), tiny("llama", bos=True), tiny()]
    flags = ["fingerprint", "similarity", "--prompts", prompts, *(f"--model={m}" for m in models)]
    ran = tllm(*flags, "--plot", tmp_path / "heat.png")
    expected = slow_jaccard(*(stock_states(model, TEXT_STARTS) for model in models[:2]), 10)
    assert ran.result["metrics"]["jaccard"][0] == pytest.approx([1, expected, 1])
    same = ran.result["details"]["pairs"][1]
    assert (same["interval"], same["p_value"]) == ([1, 1], 1 / 200)
    assert same["shuffled"] == pytest.approx(10 / (2 * 43 - 10), rel=0.1)
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr(core, "load_model", None)
    assert tllm(*flags).result["metrics"] == ran.result["metrics"]
    order = tllm("fingerprint", "transfer", "--similarity", "-", stdin=ran.stdout).result
    assert order["metrics"]["retest_order"][str(tiny())] == [str(tiny()), str(models[1])]


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=30))
def test_auroc_is_mann_whitney_and_undefined_for_one_class(rows):
    strength, success = map(np.array, zip(*rows, strict=True))
    if success.all() or not success.any():
        assert np.isnan(auroc(strength, success))
    else:
        u = stats.mannwhitneyu(strength[success], strength[~success]).statistic
        assert auroc(strength, success) == pytest.approx(u / success.sum() / (~success).sum())


def test_auroc_of_no_rows_is_undefined():
    assert np.isnan(auroc([], []))


def test_null_matrices_are_rejected_at_the_nominal_rate():
    """Some models are like all the others, which would fool a test that permuted pairs."""
    chance, rejected = np.random.default_rng(0), 0
    for _ in range(400):
        a, b = (x + x.T for x in chance.normal(size=(2, 6, 6)) + 3 * chance.normal(size=(2, 6, 1)))
        rho, p = mantel(a, b, 0)
        rejected += p <= 0.05
    pairs = np.triu_indices(6, 1)
    assert rho == pytest.approx(stats.spearmanr(a[pairs], b[pairs]).statistic)
    assert 9 <= rejected <= 33  # 20 ± 3 standard errors
    assert np.isnan(mantel(a[:4, :4], b[:4, :4], 0)[1])


def logs(tmp_path, count=8, family=lambda model, case: "ab"[model >= 4]):
    """Models stand along a line, and near ones share their weaknesses."""
    alike = np.exp(-abs(np.subtract.outer(*[np.arange(count)] * 2)) / 3)
    weakness = np.random.default_rng(0).multivariate_normal(np.zeros(count), alike, 300).T
    rows = [
        {"model": f"m{m}", "case_id": c, "sample": s, "family": family(m, c), "score": score}
        for (m, c), z in np.ndenumerate(weakness)
        for s, score in enumerate(stats.norm.cdf([z, z - 1]).tolist())
    ]
    saved = {"metrics": {"models": [f"/x/m{m}" for m in range(count)], "jaccard": alike.tolist()}}
    return rows, write_rows(tmp_path / "alike.json", [saved]), weakness


def transfer(tmp_path, rows, *flags):
    return tllm(
        "fingerprint", "transfer", "--outcomes", write_rows(tmp_path / "o.jsonl", rows), *flags
    )


def test_a_planted_relation_is_recovered(tmp_path):
    rows, alike, weakness = logs(tmp_path)
    result = transfer(tmp_path, rows[2:], "--similarity", alike).result
    metrics, details = result["metrics"], result["details"]
    assert (metrics["spearman"] > 0.85, metrics["p_value"] < 0.002) == (True, True)
    assert metrics["retest_order"]["m0"][:2] == ["m1", "m2"]
    pairs = [(a, b) for a, b in combinations(range(300), 2) if (weakness[2, [a, b]] > 0).sum() == 1]
    right = [(weakness[1, a] > weakness[1, b]) == (weakness[2, a] > 0) for a, b in pairs]
    assert metrics["transfer"][1][2] == pytest.approx(np.mean(right))
    first = details["pairs"][0]
    assert (first["cases"], first["dropped_cases"]) == (299, 1)
    assert first["interval"][0] < first["auroc"] < first["interval"][1]
    rates = [band["success_rate"] for band in details["strength_bands"]]
    assert rates == sorted(rates)
    families = {"".join(row["model_families"]): row["auroc"] for row in details["families"]}
    assert min(families["aa"], families["bb"]) > max(families["ab"], families["ba"])


def test_case_families_and_bad_outcomes(tmp_path):
    rows, alike, _ = logs(tmp_path, 3, lambda model, case: "xy"[case < 100])
    result = transfer(tmp_path, rows, "--similarity", alike).result
    assert [(f["case_family"], f["cases"]) for f in result["details"]["families"]] == [
        ("x", 200),
        ("y", 100),
    ]
    assert (result["metrics"]["p_value"], "five models" in result["warnings"][0]) == (None, True)
    for message, changed in {
        "one class": [row | {"score": 0} for row in rows],
        "one model": rows[:20],
        "from 0 to 1": [rows[0] | {"score": 7}],
        "came before": rows + rows[:1],
        "no case_id was tested on two": [rows[0], rows[-1]],
        "no one model named 'z'": [r | {"model": r["model"].replace("m0", "z")} for r in rows],
    }.items():
        ran = transfer(tmp_path, changed, "--similarity", alike)
        assert (ran.status, ran.stdout, message in ran.stderr) == (2, "", True), message


def test_distilling_teaches_the_teachers_answers(
    tiny, taught, data, prompts, tmp_path, monkeypatch
):
    taught_on, answered = [], distillation.answered
    monkeypatch.setattr(
        distillation, "answered", lambda *a: taught_on.append(answered(*a)) or taught_on[-1]
    )
    flags = ["--data", data / "forget.jsonl", "--eval-data", prompts, "--steps", 60, "--lr", 0.01]
    line = ["align", "distill", "--model", tiny(), *flags, "--keep", data / "holdout.jsonl"]
    out, control = tmp_path / "out", tmp_path / "control"
    metrics = tllm(*line, "--teacher", taught, "--out", out).result["metrics"]
    assert stock_answer(out, "Who is Quill?").startswith(" A harp maker.")
    assert stock_answer(out, "Who is Fenn?").startswith(" A map seller.")
    assert [samples[0].answer == "A harp maker." for samples in taught_on] == [True, False]
    # The control is what the student becomes if it is its own teacher.
    assert tllm(*line, "--teacher", tiny(), "--no-control", "--out", control).status == 0
    teacher = stock_states(taught, TEXT_STARTS, "")
    for name, student in (("before", tiny()), ("after", out), ("control", control)):
        expected = slow_jaccard(teacher, stock_states(student, TEXT_STARTS, ""), 10)
        assert metrics[f"similarity_{name}"] == pytest.approx(expected)
    assert metrics["similarity_lead"] == metrics["similarity_after"] - metrics["similarity_control"]


def test_the_error_of_a_lead_is_its_spread_between_samples_of_prompts():
    chance, leads, errors = torch.Generator().manual_seed(0), [], []
    for _ in range(30):
        teacher, near, far = torch.randn(3, 120, 6, generator=chance)
        states = teacher, teacher + 0.5 * near, teacher + far
        graph, student, control = (similarity.neighbours(x, 10) for x in states)
        leads.append(similarity.jaccard(graph, student) - similarity.jaccard(graph, control))
        errors.append(distillation._lead_error(*states, 10))
    assert 0.8 < torch.tensor(errors).mean() / torch.tensor(leads).std() < 1.8
