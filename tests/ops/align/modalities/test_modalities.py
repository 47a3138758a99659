from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

from support import ROOT, tllm, write_rows
from tllm.ops.align.modalities import adapters, formulas
from tllm.ops.align.modalities.adapters import PairedItems, procrustes
from tllm.ops.align.modalities.formulas import cs_divergence
from tllm.ops.align.modalities.settings import ModalitySettings
from vision_support import colour_folders, image_text_net, save_image_text

SAMPLE = ROOT / "tests/samples/v1/modalities"


def cloud(seed, rows, width=4):
    points = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).double()
    return torch.nn.functional.normalize(points)


@given(st.integers(0, 99), st.integers(1, 9), st.integers(1, 9), st.floats(0.05, 2))
def test_the_divergences_invariants(seed, m, n, sigma):
    x, y = cloud(seed, m), cloud(seed + 100, n)
    value = cs_divergence(x, y, sigma).item()
    assert -1e-9 <= value <= 4 / sigma**2
    assert cs_divergence(y, x.flip(0).repeat(2, 1), sigma).item() == pytest.approx(value)
    assert cs_divergence(x, x, sigma).item() == pytest.approx(0, abs=1e-9)
    assert cs_divergence(x[:1], y[:1], sigma).item() == pytest.approx(
        (x[0] - y[0]).square().sum() / sigma**2
    )


def test_blocks_match_the_dense_formula_and_its_gradient(monkeypatch):
    monkeypatch.setattr(formulas, "_BLOCK", 3)
    x, y = cloud(0, 7), cloud(1, 5)
    xx, yy, xy = (
        np.exp(-cdist(a, b, "sqeuclidean") / 2).mean() for a, b in ((x, x), (y, y), (x, y))
    )
    assert cs_divergence(x, y, 1).item() == pytest.approx(np.log(xx * yy / xy**2))
    assert formulas.mmd(x, y, 1).item() == pytest.approx(xx + yy - 2 * xy)
    assert torch.autograd.gradcheck(lambda y: cs_divergence(x, y, 1), y.requires_grad_())


def test_gaussians_approach_their_closed_form():
    x, y = 0.5 * torch.randn(2, 3000, 2, generator=torch.Generator().manual_seed(0))
    assert cs_divergence(x, y + 1, 1).item() == pytest.approx(2 / 1.5, rel=0.05)


def test_training_descends_the_divergences_plus_infonce_both_ways(monkeypatch):
    logged = []
    monkeypatch.setattr(adapters, "Descent", lambda _, losses: logged.append(sum(losses(0))))
    monkeypatch.setattr(adapters, "Loop", lambda *_: SimpleNamespace(run=list))
    images, texts = ([cloud(first + n, 3).float() for n in range(5)] for first in (0, 10))
    sample = PairedItems(images, texts, range(5))
    settings = ModalitySettings(weight=0.3, token_weight=0.7)
    adapters.trained(adapters.untrained(sample, 0, True, 0), sample, "cs", settings, 0)
    x, y = sample.stacked()
    logits = (x @ y.T / 0.07).numpy()
    contrast = -np.mean([log_softmax(logits, axis).diagonal() for axis in (0, 1)])
    tokens = np.mean([cs_divergence(a[1:], b[1:], 1) for a, b in zip(images, texts, strict=True)])
    wanted = cs_divergence(x, y, 1).item() + 0.3 * contrast + 0.7 * tokens
    assert logged[0].item() == pytest.approx(wanted, rel=1e-5)


def test_procrustes_matches_scipy():
    x, y = cloud(0, 9), cloud(1, 9)
    found = procrustes(PairedItems(x.split(1), y.split(1), range(9)))["weight"]
    assert found.T.numpy() == pytest.approx(orthogonal_procrustes(y, x)[0])


def test_the_divergence_closes_a_gap_that_infonce_leaves(tmp_path):
    chance = np.random.default_rng(0)
    shared = chance.normal(size=(400, 6))
    image = np.hstack([shared, np.full((400, 2), 5)])
    text = shared @ chance.normal(size=(6, 10)) + 0.1 * chance.normal(size=(400, 10))
    np.savez(
        file := tmp_path / "e.npz", image=image[:300], text=text[:300], unpaired_text=text[300:]
    )
    flags = ["--pairs", file, "--lr", 0.03, "--epochs", 50, "--out", tmp_path / "out"]
    ran = tllm("align", "modalities", *flags)
    rows = {row["method"]: row for row in ran.result["details"]["table"]}
    assert rows["cs"]["gap"] < rows["infonce"]["gap"] / 2
    assert rows["cs"]["recall_at_5"] > 0.9 > rows["before"]["recall_at_5"]
    flags = [
        "--adapter",
        "-",
        "--images",
        file,
        "--texts",
        file,
        "--out",
        tmp_path / "v.safetensors",
    ]
    vectors = load_file(
        tllm("align", "modalities", "embed", *flags, stdin=ran.stdout).result["output"]
    )
    assert (vectors["image"] * vectors["text"]).sum(1).mean() > 0.8


def test_encoders_tokens_and_retrieval(tiny, tmp_path):
    folder = colour_folders(tmp_path / "pictures")
    rows = [{"image": str(path), "text": path.parent.name} for path in sorted(folder.glob("*/*"))]
    clip = save_image_text(image_text_net("clip"), tmp_path / "clip")
    start = ["align", "modalities", "--pairs", write_rows(tmp_path / "p.jsonl", rows), "--force"]
    start += ["--no-baselines", "--image-model", clip, "--out", tmp_path / "out", "--lr", 0.02]
    gaps = [tllm(*start, "--token-weight", weight).result["metrics"]["gap"] for weight in (0, 1)]
    assert gaps[0] != gaps[1]
    assert tllm(*start, "--text-model", tiny(), "--hidden", 4).status == 0
    flags = ["--adapter", tmp_path / "out", "--images", folder, "--text", "red", "--text", "blue"]
    for row in tllm("align", "modalities", "retrieve", *flags).rows:
        assert {Path(hit["image"]).parent.name for hit in row["images"]} == {row["text"]}
    assert "is no image encoder" in tllm(*start, "--image-model", tiny()).stderr


def test_a_version_1_adapter_still_opens(tmp_path):
    np.savez(tmp_path / "t.npz", text=[[0, 2.0]])
    flags = [
        "--adapter",
        SAMPLE,
        "--texts",
        tmp_path / "t.npz",
        "--out",
        tmp_path / "v.safetensors",
    ]
    found = load_file(tllm("align", "modalities", "embed", *flags).result["output"])
    assert found["text"][0].tolist() == pytest.approx([0.6, 0.8, 0])
