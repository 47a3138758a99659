"""Verifiers against closed forms, and keys on small populations of each kind."""

import json
import math
import random
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mock_server import Vllm, mock_server
from support import ROOT, load, make_model, rewrite_weights, stock, tllm, write_rows
from tllm.ops.core.models.compression import prune_weights
from tllm.ops.core.options import RunOptions
from tllm.ops.fingerprint import inputs, verifiers
from tllm.ops.fingerprint.key import FingerprintKey, judge, rank_p_value
from tllm.ops.fingerprint.peers import comparable
from tllm.ops.fingerprint.probes import CausalProbe, load_probe
from tllm.ops.fingerprint.settings import FingerprintSettings
from tllm.ops.fingerprint.subjects import open_subject
from tllm.ops.fingerprint.variants import variants
from vision_support import LABELS, make_classifier

SAMPLE = ROOT / "tests/samples/v1/fingerprint.key"
SMALL = ["--queries", 24, "--pool", 48, "--steps", 20]


def test_untrained_verifiers_score_half_and_pairs_are_separate():
    weights = verifiers.untrained("liteguard", 5, 3, 0)
    features = torch.randn(3, 5, 3, generator=torch.Generator().manual_seed(0))
    found = verifiers.logits({n: w.requires_grad_() for n, w in weights.items()}, features)
    losses = verifiers.losses(*found.split(1))
    assert losses.tolist() == pytest.approx([3 * math.log(2)] * 5)
    losses[2].backward()
    expected = torch.zeros(5, 3)
    expected[2] = (-0.5 * features[0, 2] - features[1, 2] + 1.5 * features[2, 2]) / 2
    torch.testing.assert_close(weights["weight"].grad, expected)


@pytest.mark.parametrize("method", ["liteguard", "metav"])
def test_selection_keeps_the_queries_that_separate(method):
    features = torch.randn(16, 30, 4, generator=torch.Generator().manual_seed(0))
    features[:8, [3, 11, 20]] += 5
    fitted = verifiers.fit(method, features[:8], features[8:], 3, 60, 0)
    assert sorted(fitted.chosen.tolist()) == [3, 11, 20]


@given(st.lists(st.floats(0, 1), min_size=2, max_size=40, unique=True))
def test_leave_one_out_p_values_are_uniform(scores):
    found = [rank_p_value(s, scores[:at] + scores[at + 1 :]) for at, s in enumerate(scores)]
    assert sorted(found) == pytest.approx([(n + 1) / len(scores) for n in range(len(scores))])


def test_verdicts_need_enough_models_and_ties_never_accuse():
    assert judge(0.9, [0.5] * 19, 0.05)[:2] == (0.05, "detected")
    assert judge(0.5, [0.5] * 19, 0.05)[:2] == (1, "not detected")
    p, verdict, reason = judge(0.9, [0.5] * 19, 0.01)
    assert (p, verdict, "80 more" in reason) == (None, "inconclusive", True)


def test_scores_are_centred_log_probabilities_and_variants_leave_the_model_alone(tiny):
    probe, queries = CausalProbe(load(tiny()), ["in", "the", "of"]), ["The town", "He was born"]
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny())
    words = [tokenizer(word).input_ids[0] for word in (" in", " the", " of")]
    with torch.no_grad():
        others = [variant.scores(queries) for variant in variants(probe, queries, 0)]
        for query, found in zip(queries, ours := probe.scores(queries), strict=True):
            logs = (
                stock(tiny())(**tokenizer(query, return_tensors="pt")).logits[0, -1].log_softmax(0)
            )
            torch.testing.assert_close(found, logs[words] - logs[words].mean(), atol=1e-4, rtol=0)
    assert len({float(scores[0, 0]) for scores in (ours, *others)}) == 5


def test_pruning_zeroes_each_rows_smallest():
    layer = torch.nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor([[1.0, -4, 2, 3], [9, 8, -7, 6]])
    prune_weights(layer, 0.5)
    assert layer.weight.tolist() == [[0, -4, 0, 3], [9, 8, 0, 0]]


@pytest.fixture(scope="module")
def population(tmp_path_factory):
    """For each kind: mine, a noisy copy, and six others."""
    root = tmp_path_factory.mktemp("population")
    for kind in ("causal", "text", "image"):
        for seed, name in enumerate(["mine", *(f"others/{n}" for n in range(6))]):
            if kind == "causal":
                make_model(root / kind / name, ("gpt2", "llama")[seed % 2], seed=seed)
            else:
                make_classifier(root / kind / name, kind, seed)
        rewrite_weights(
            shutil.copytree(root / kind / "mine", root / kind / "copy"),
            lambda tensors: {n: t * (1 + 0.03 * torch.randn_like(t)) for n, t in tensors.items()},
        )
    return root


def create(folder, key, *flags):
    models = ["--model", folder / "mine", "--independent", folder / "others", "--fit", 2]
    return tllm("fingerprint", "create", *models, "--key", key, *SMALL, *flags)


def verify(key, *flags, stdin=None):
    return tllm("fingerprint", "verify", "--key", key, "--alpha", 0.2, *flags, stdin=stdin)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *((kind, "liteguard") for kind in ("causal", "text", "image")),
        ("causal", "distance"),
        ("text", "metav"),
        ("image", "metav"),
    ],
)
def test_a_copy_is_detected_and_another_model_is_not(population, tmp_path, kind, method):
    folder, key = population / kind, tmp_path / "k"
    made = create(folder, key, "--method", method).result
    assert (made["output"], key.stat().st_mode & 0o777) == (str(key), 0o600)
    assert made["metrics"]["positives"] == (1 if method == "distance" else 5)
    ran = verify(key, "--model", folder / "copy")
    assert (ran.status, ran.result["metrics"]["p_value"]) == (0, 0.2)
    ran = verify(key, "--model", folder / "others/3")
    assert (ran.status, ran.result["metrics"]["verdict"]) == (3, "not detected")
    ran = verify(key, "--model", folder / "copy", "--alpha", 0.05)
    assert (ran.status, ran.result["metrics"]["verdict"]) == (3, "inconclusive")
    assert "15 more --independent" in ran.stderr


def test_a_checkpoint_a_server_and_a_file_of_answers_agree(population, tmp_path):
    folder, key, queries = population / "causal", tmp_path / "k", tmp_path / "q.jsonl"
    create(folder, key)
    direct = verify(key, "--model", folder / "copy", "--access", "answers").result["metrics"]
    verify(key, "--export-queries", queries)
    answers = tllm(
        "generate", "--model", folder / "copy", "--prompts", queries, "--max-new-tokens", 4
    )
    assert verify(key, "--answers", "-", stdin=answers.stdout).result["metrics"] == direct
    said = {row["prompt"]: row["text"] for row in answers.rows}
    with mock_server(lambda prompt, _: said.get(prompt, " a")) as server:
        assert verify(key, "--endpoint", server.url).result["metrics"] == direct
        hot = verify(key, "--endpoint", server.url, "--extra-body", '{"temperature": 1}').result
    assert direct["verdict"] == "detected"
    assert hot["metrics"] == {"verdict": "inconclusive", "p_value": None, "score": None}


@pytest.mark.parametrize("bos", [False, True])
def test_a_server_with_another_start_token_clears_nobody(population, tiny, tmp_path, bos):
    models = ["--model", tiny("gpt2", bos=bos), "--independent", population / "causal/others"]
    flags = ["--fit", 2, "--no-snapshots", "--key", tmp_path / "k", *SMALL]
    assert tllm("fingerprint", "create", *models, *flags).status == 0
    for start in ([], ["<s>"]):
        with mock_server(like=Vllm(lambda _: {"the": 0}, start=start)) as server:
            ran = verify(tmp_path / "k", "--endpoint", server.url)
        assert ("such as BOS" in ran.stderr) == (len(start) != bos)


def test_exported_pictures_get_the_labels_that_tllm_saw(population, tmp_path):
    folder, key, queries = population / "image", tmp_path / "k", tmp_path / "q.jsonl"
    create(folder, key)
    verify(key, "--export-queries", queries)
    net, rows = hf.AutoModelForImageClassification.from_pretrained(folder / "copy"), []
    for row in map(json.loads, queries.read_text().splitlines()):
        pixels = torch.tensor(np.array(Image.open(tmp_path / row["image"]))).permute(2, 0, 1) / 255
        rows.append(row | {"label": LABELS[net((pixels[None] - 0.5) / 0.2).logits.argmax()]})
    direct = verify(key, "--model", folder / "copy", "--access", "answers").result["metrics"]
    assert (
        verify(key, "--answers", write_rows(tmp_path / "a.jsonl", rows)).result["metrics"] == direct
    )
    odd = write_rows(tmp_path / "a.jsonl", [row | {"label": "sock"} for row in rows])
    assert "'sock' is not one of" in verify(key, "--answers", odd).stderr


def test_images_are_optimised_alike_whole_and_in_batches(population, monkeypatch):
    mine, other = (
        load_probe(open_subject(population / "image" / name), LABELS, RunOptions())
        for name in ("mine", "others/0")
    )
    start, settings = (
        inputs.random_images(6, mine.shape, random.Random(0)),
        FingerprintSettings(steps=8),
    )

    @torch.no_grad()
    def optimised():
        return inputs.optimised_images(start, [mine], [other], settings, random.Random(0))

    def gap(images):
        return (mine.scores(images) - other.scores(images)).norm()

    whole = optimised()
    assert gap(whole) > 1.2 * gap(start)
    monkeypatch.setattr(inputs, "_NUMBERS_AT_ONCE", 400)
    torch.testing.assert_close(optimised(), whole, atol=0.005, rtol=0)


def test_labels_are_matched_by_name(population, tmp_path):
    mine = population / "text/mine"
    turned = make_classifier(tmp_path / "turned", "text", 0, LABELS[::-1])
    rewrite_weights(
        turned, lambda all: all | {n: t.flip(0) for n, t in all.items() if "classif" in n}
    )
    first, second = (
        load_probe(open_subject(folder), LABELS, RunOptions()).scores(["a town", "the king was"])
        for folder in (mine, turned)
    )
    torch.testing.assert_close(first, second)


def test_bad_populations_are_refused(population, tmp_path, taught, tiny):
    causal, key = population / "causal", tmp_path / "k"
    odd = make_classifier(tmp_path / "odd", "text", 9, ["a", "b"])
    for message, folder, flags in (
        ("comes from", causal, ["--independent", causal / "mine"]),
        ("comes from", causal, ["--model", tiny("llama"), "--independent", taught]),
        ("same weights", causal, ["--independent", causal / "others/1"]),
        ("of the kind", causal, ["--independent", population / "text/mine"]),
        ("no label 'bag'", population / "text", ["--independent", odd]),
        ("inside a checkpoint", causal, ["--key", causal / "mine/k"]),
    ):
        ran = create(folder, key, *flags)
        assert (ran.status, message in ran.stderr, key.exists()) == (2, True, False), message
    key.write_text("notes")
    assert "leaves it alone" in create(causal, key, "--force").stderr


def test_a_peer_is_as_near_as_sure_and_as_good_as_the_rest():
    outputs = 3 + torch.randn(8, 400, generator=torch.Generator().manual_seed(0))
    losses = torch.tensor([1, 1.1, 0.9, 1, 1, 1, 1.3, 0.7])
    assert comparable(outputs, losses) == [True] * 5 + [False] * 2
    huddled = torch.cat([outputs[:3], 3 + (outputs[3:] - 3) / 9])  # as undertrained models are
    assert comparable(huddled, torch.ones(8))[2:] == [False] * 5
    timid = torch.cat([outputs[:1], outputs[1:] / 2]) - outputs.mean(0) * torch.tensor(
        [[1], *[[0.5]] * 7]
    )
    assert not any(comparable(timid, torch.ones(8)))


def test_untrained_models_calibrate_nothing_for_a_trained_one(population, taught, tmp_path):
    flags = ["--model", taught, "--from-scratch", "--independent", population / "causal/others"]
    flags += ["--independent", make_model(tmp_path / "m", seed=9)]
    made = tllm("fingerprint", "create", *flags, "--fit", 1, "--key", tmp_path / "k", *SMALL).result
    assert (made["metrics"]["calibration_models"], len(made["details"]["left_out"])) == (0, 7)
    ran = verify(tmp_path / "k", "--model", taught)
    assert (ran.status, ran.result["metrics"]["verdict"]) == (3, "inconclusive")
    assert "peers of yours" in ran.result["details"]["reason"]


def nudged(source, place, seed, size=0.03):
    noise = torch.Generator().manual_seed(seed)
    rewrite_weights(
        shutil.copytree(source, place),
        lambda all: {n: t + size * torch.randn(t.shape, generator=noise) for n, t in all.items()},
    )
    return place


def test_a_fine_tunes_key_accuses_neither_its_base_nor_its_siblings(population, tmp_path):
    base, strangers = population / "causal/mine", population / "causal/others"
    mine, innocent, *_ = (
        nudged(base, tmp_path / name, seed)
        for seed, name in enumerate(["mine", "innocent", *(f"siblings/{n}" for n in range(6))])
    )
    suspects = [nudged(mine, tmp_path / "copy", 99, 0.005), base, innocent, strangers / "0"]

    def accused(*flags):
        flags = ["--model", mine, "--key", tmp_path / "k", "--force", *SMALL, *flags]
        assert tllm("fingerprint", "create", *flags).status == 0
        return [verify(tmp_path / "k", "--model", suspect).status == 0 for suspect in suspects]

    assert accused("--independent", strangers, "--fit", 2, "--base", base) == [False] * 4
    assert "fingerprint weights" in verify(tmp_path / "k", "--model", innocent).stderr
    for flags in (["--base", base], []):
        found = accused("--independent", tmp_path / "siblings", "--fit", 2, *flags)
        assert found == [True, False, False, False]


def test_a_lineage_shows_that_a_model_is_a_fine_tune(population, data, tmp_path):
    folder, key = population / "causal", tmp_path / "k"
    flags = ["--model", folder / "mine", "--data", data / "forget.jsonl", "--steps", 1]
    mine = tllm("align", "sft", *flags, "--out", tmp_path / "mine").result["output"]
    assert create(folder, key, "--model", mine).result["details"]["base"] == str(folder / "mine")
    assert verify(key, "--model", folder / "mine").result["metrics"]["verdict"] == "inconclusive"
    create(folder, key, "--model", mine, "--from-scratch", "--force")
    assert verify(key, "--model", folder / "mine").status == 0
    owned, arrays = FingerprintKey.read(key)  # as version 1 would have made it
    key.write_bytes(owned.model_copy(update={"unlike": None}).encode(arrays))
    assert verify(key, "--model", folder / "mine").result["metrics"]["verdict"] == "inconclusive"


def test_a_key_of_format_2_keeps_its_base_and_floors():
    owned, _ = FingerprintKey.read(ROOT / "tests/samples/v2/fingerprint.key")
    floor, top = owned.floors["scores"], max(owned.calibration["scores"])
    found = [owned.verdict(score, "scores", 0.2)[1] for score in (top, floor, floor + 0.01)]
    assert (owned.base, found) == ("base", ["not detected", "inconclusive", "detected"])


def test_a_key_of_format_1_gives_its_verdict(tmp_path):
    owned, _ = FingerprintKey.read(SAMPLE)
    answers = SAMPLE.with_name("fingerprint-answers.jsonl")
    metrics = (result := verify(SAMPLE, "--answers", answers).result)["metrics"]
    assert "version 1 cannot show" in result["details"]["reason"]
    assert (owned.method, metrics["verdict"], metrics["p_value"]) == ("liteguard", "detected", 0.2)
