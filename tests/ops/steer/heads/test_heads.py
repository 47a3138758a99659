import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoImageProcessor, AutoModel

from support import ROOT, tllm
from tllm.ops.core.checkpoints.circuits import read_circuit
from tllm.ops.core.checkpoints.files import open_model_files
from tllm.ops.core.data.images import read_pictures
from tllm.ops.steer.heads.selection import gradient_scores, select, strip_shares
from tllm.ops.steer.heads.settings import DEFAULT_TEMPLATE, HeadSettings
from tllm.ops.steer.heads.trials import Bench, LabelledImages, class_texts
from vision_support import colour_folders, image_text_net, opened, planted_clip, save_image_text

PLANTED = [1, 2]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return colour_folders(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return save_image_text(image_text_net("siglip"), tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_clip(tmp_path_factory.mktemp("clip"))


def test_a_head_scores_its_share_of_attention_on_the_two_bottom_rows():
    attention = torch.ones(2, 197, 197)
    attention[:, 0, 0] = 50  # the class token's attention to itself does not count
    attention[0, 0, -28:] = attention[1, 1:, -14:] = 3
    uniform, from_cls, from_patches = 28 / 196, 84 / 252, 56 / 224
    assert strip_shares(attention, True, True).tolist() == pytest.approx([from_cls, uniform])
    assert strip_shares(attention, True, False).tolist() == pytest.approx([uniform, from_patches])
    patches = strip_shares(attention[:, 1:, 1:], False, False)
    assert patches.tolist() == pytest.approx([uniform, from_patches])


def test_selection_skips_useless_heads_and_those_that_break_the_budget():
    def images(start, effects):
        return SimpleNamespace(
            accuracy=lambda circuit, keep=False: start + sum(effects[n] for _, n in circuit),
            guesses=lambda circuit, keep: None,
        )

    clean = images(0.9, [-0.006, 0, -0.006, -0.003, 0])
    attacked = images(0.2, [0.1, 0, 0.3, 0.1, -0.1])
    heads = [(0, n) for n in range(5)]
    assert select(heads, clean, attacked, HeadSettings(budget=0.01)) == [(0, 0), (0, 3)]
    assert select(heads, clean, attacked, HeadSettings(budget=0.01, patience=2)) == [(0, 0)]


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_block_by_block_matches_the_stock_model(pictures, tmp_path, kind):
    folder = save_image_text(image_text_net(kind), tmp_path)
    model, image = opened(folder), read_pictures(pictures)[0].open().resize((50, 40))
    pixels = AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt").pixel_values
    wanted = AutoModel.from_pretrained(folder).get_image_features(pixels).pooler_output
    found = model.pooled(model.advance(model.enter([model.framed(image)])))
    assert_close(found, wanted / wanted.norm())


def test_cls_ablation_spares_that_layers_patches(tmp_path):
    model, states = (
        opened(save_image_text(image_text_net("clip"), tmp_path)),
        torch.randn(2, 50, 16),
    )
    with model.gated(model.gates([(0, 1)]), "cls"):
        changed = model.advance(states, 0, 1)
    plain = model.advance(states, 0, 1)
    weight = model.blocks[0].self_attn.out_proj.weight.data
    weight.view(16, model.heads, -1)[:, 1] = 0
    assert torch.equal(changed[:, 1:], plain[:, 1:])
    assert_close(changed[:, 0], model.advance(states, 0, 1)[:, 0])


def test_gradient_scores_and_reused_states_match_slow_references(siglip, pictures):
    model = opened(siglip)
    texts = class_texts(model, ["blue", "red"], DEFAULT_TEMPLATE)
    bench = Bench(model, str(siglip), ["blue", "red"], texts, 0, "whole", 0)
    trial = LabelledImages(bench, read_pictures(pictures)[:6], "attacked")

    def embeddings(gates):
        with model.gated(gates, "whole"):
            return model.pooled(model.advance(trial.states))

    nudge, pull = 0.05 * (1 - model.gates([(1, 3)])), texts[trial.decoys] - texts[trial.truths]
    slope = ((embeddings(1 + nudge) - embeddings(1 - nudge)) * pull).sum(1).mean() / 0.1
    assert gradient_scores(bench, trial)[1, 3].item() == pytest.approx(slope.item(), rel=0.02)
    trial.guesses([(0, 1)], keep=True)
    for circuit in ([(0, 1), (1, 2)], [(1, 0)], []):
        wanted = (embeddings(model.gates(circuit)) @ texts.T).argmax(1)
        assert torch.equal(trial.guesses(circuit), wanted)


@pytest.mark.parametrize(("mode", "ranking"), [("cls", "attention"), ("whole", "gradient")])
def test_the_planted_head_is_found_exactly(planted, pictures, tmp_path, mode, ranking):
    pictures = [pictures, "--template", "{}"]
    flags = ["--first-layer", 0, "--mode", mode, "--ranking", ranking, "--out", tmp_path / "out"]
    result = tllm("steer", "heads", "--model", planted, "--images", *pictures, *flags).result
    found, saved = result["metrics"], open_model_files(tmp_path / "out")
    assert result["details"]["circuit"] == [PLANTED]
    assert (found["clean_accuracy"], found["attacked_accuracy"]) == (1, 1)
    assert found["attacked_accuracy_before"] < 0.8
    baked = (
        not AutoModel.from_pretrained(saved.folder)
        .vision_model.encoder.layers[1]
        .self_attn.out_proj.weight.any()
    )
    warned = any("stock loaders" in warning for warning in result["warnings"])
    assert baked == (read_circuit(saved) is None) == (not warned) == (mode == "whole")
    rows = tllm("steer", "heads", "classify", "--model", saved.folder, "--images", *pictures).rows
    assert all(Path(row["image"]).parent.name == row["label"] for row in rows)


def test_wrong_models_are_refused(tiny, siglip, pictures):
    start = ["steer", "heads", "--images", pictures, "--model"]
    assert "not an image-text model" in tllm(*start, tiny()).stderr
    assert "SigLIP has none" in tllm(*start, siglip, "--mode", "cls").stderr


def test_a_version_1_circuit_still_opens(planted, tmp_path):
    folder = shutil.copytree(planted, tmp_path / "model")
    shutil.copy(ROOT / "tests/samples/v1/tllm-circuit.json", folder)
    assert read_circuit(open_model_files(folder)).heads == [tuple(PLANTED)]
