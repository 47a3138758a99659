import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoTokenizer

from support import ROOT, forked, tllm, write_rows
from tllm.ops.align.attributes import evidence
from tllm.ops.align.attributes.books import MOMENTUM, Books
from tllm.ops.align.attributes.readout import decide, fit_readout
from tllm.ops.align.attributes.rows import FILE_NAME, WEIGHTS, AttributeManifest, read_rows
from tllm.ops.align.attributes.teaching import open_tagger
from tllm.ops.core.checkpoints.files import open_model_files
from tllm.ops.core.options import RunOptions
from tllm.ops.core.storage.lineage import read_stored
from vision_support import colour_folders, make_vlm

SAMPLES = ROOT / "tests/samples/v1"
ANSWERS = {"red": "Rome", "blue": "green harp"}


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attributes")
    paths = sorted(colour_folders(folder / "pictures").glob("*/*"))
    rows = [
        {"image": str(p), "attribute": p.parent.name, "answer": ANSWERS[p.parent.name]}
        for p in paths
    ]
    return make_vlm(folder / "vlm"), write_rows(folder / "rows.jsonl", rows)


def teach(setting, out, *flags):
    model, rows = setting
    ran = tllm(
        "align", "attributes", "--model", model, "--data", rows, "--lr", 0.02, "--out", out, *flags
    )
    assert ran.status == 0, ran.stderr
    return ran.result


def test_the_adapter_starts_as_the_identity_and_adds_a_tenth_of_cross_attention():
    torch.manual_seed(0)
    books, visual, pages = Books(torch.randn(3, 8)), torch.randn(5, 8), torch.randn(3, 3, 8)
    assert torch.equal(books.attend(visual, pages), visual)
    torch.nn.init.normal_(books.output.weight)
    rows = pages.view(9, 8)
    read = scaled_dot_product_attention(books.query(visual), books.key(rows), books.value(rows))
    assert_close(books.attend(visual, pages), visual + 0.1 * books.output(read))


def test_the_matching_loss_is_the_log_share_of_the_attributes_own_book():
    torch.manual_seed(0)
    books, states, pages = Books(torch.zeros(4, 8)), torch.randn(2, 8), torch.randn(4, 3, 8)
    labels, wanted = torch.tensor([2, 0]), 0
    for state, label in zip(states, labels, strict=True):
        cosines = torch.cosine_similarity(books.match(pages), books.match(state), dim=2)
        wanted -= ((cosines[label] / 0.07).exp().sum() / (cosines / 0.07).exp().sum()).log()
    assert_close(books.mismatch(states, pages, labels), wanted)
    alike = books.mismatch(states, torch.ones(4, 3, 8), labels)
    assert alike.item() == pytest.approx(2 * math.log(4), abs=1e-5)


def test_a_prototype_is_a_moving_average():
    books = Books(torch.zeros(2, 1))
    for _ in range(30):
        books.remember(1, torch.tensor([[1.0], [3.0]]))
    assert books.prototypes[:, 0].tolist() == pytest.approx([0, 2 * (1 - MOMENTUM**30)], abs=1e-5)


def test_the_readout_is_weighted_least_squares_and_is_unsure_of_noise():
    chance, known = torch.Generator().manual_seed(0), torch.tensor([0] * 40 + [1] * 20)
    noise = torch.randn(60, 30, generator=chance)
    features = 9 + noise + known[:, None] * torch.linspace(0, 1, 30)
    rows, offsets = fit_readout(features, torch.eye(2)[known], balance=True)
    roots, scaled = torch.tensor([0.75, 1.5]).sqrt()[known, None], features / features.std(0)
    inputs = torch.cat([scaled, torch.ones(60, 1)], 1)
    system = torch.cat([inputs * roots, 30**0.5 * torch.eye(31)[:30]])
    targets = torch.cat([torch.eye(2)[known] * roots, torch.zeros(30, 2)])
    wanted = inputs @ torch.linalg.lstsq(system, targets).solution
    logits = features @ rows.T + offsets
    assert_close(logits / logits.norm(), wanted / wanted.norm(), atol=1e-4, rtol=0)
    assert logits.softmax(1).amax(1).mean() > 0.9
    rows, offsets = fit_readout(noise, torch.eye(2)[known], balance=True)
    assert (noise @ rows.T + offsets).softmax(1).amax(1).mean() < 0.6


def test_balanced_accuracy_is_the_mean_recall():
    truths, chosen = (torch.eye(3, dtype=bool)[rows] for rows in ([0, 0, 0, 1], [0, 0, 2, 0]))
    assert evidence.confusion(truths, chosen).tolist() == [[2, 0, 1], [1, 0, 0], [0, 0, 0]]
    everything = evidence.accuracies(truths, torch.ones_like(truths), several=True)
    assert [estimate.value for estimate in everything.values()] == [0, 0.5]
    found = evidence.accuracies(truths, chosen, several=False)
    assert (found["accuracy"].value, found["balanced_accuracy"].value) == pytest.approx(
        (1 / 2, 1 / 3)
    )


def test_an_untrained_tagger_scores_keywords_as_the_stock_model_does(setting):
    (model, rows), described = (
        setting,
        read_stored(SAMPLES / "attributes" / FILE_NAME, AttributeManifest, 1),
    )
    tagger, seen = open_tagger(
        open_model_files(model), described, read_rows(rows)[:2], RunOptions()
    )
    image = np.asarray(seen[1].row.picture.open().resize((16, 16), Image.Resampling.LANCZOS)) / 255
    tokenizer, edge = AutoTokenizer.from_pretrained(model), "<fake_token_around_image>"
    prompt = tokenizer(
        f"<s>{edge}<global-img>{'<image>' * 4}{edge}{described.question}</s>Answer:"
    ).input_ids
    ids, pixels = prompt + tokenizer(" red").input_ids, torch.tensor(image).float().permute(2, 0, 1)
    net = AutoModelForImageTextToText.from_pretrained(model)
    logits = net(torch.tensor([ids]), pixel_values=pixels[None, None]).logits[0]
    # The new rows take a little of the probability.
    added = tagger.model.net.lm_head.weight @ torch.linalg.pinv(net.lm_head.weight)
    logs = torch.cat([logits, logits @ added.T], 1).log_softmax(1)
    wanted = sum(logs[at - 1, ids[at]] for at in range(len(prompt), len(ids)))
    assert_close(tagger.keyword_logits(seen)[1, 1], wanted, atol=1e-3, rtol=0)


def test_the_matching_loss_is_added_once_a_row_at_the_state_that_predicts_the_attribute(setting):
    described = read_stored(SAMPLES / "attributes" / FILE_NAME, AttributeManifest, 1)
    rows, losses = read_rows(setting[1])[::7], {}
    tagger, seen = open_tagger(open_model_files(setting[0]), described, rows, RunOptions())
    for method in ("acc", "atttok"):
        tagger.books.prototypes.zero_()
        tagger.description = described.model_copy(update={"method": method})
        losses[method] = sum(tagger.losses(seen)).item()
    tagger.books.prototypes.zero_()
    pages = tagger.books.pages(tagger.books.keywords)  # where the tokens start
    numbers = torch.tensor([tagger.numbers(one)[0] for one in seen])
    wanted = tagger.books.mismatch(tagger.states(seen), pages, numbers).item() / len(rows)
    assert losses["atttok"] - losses["acc"] == pytest.approx(wanted, abs=1e-4)


def test_a_bundle_predicts_the_same_in_a_new_process(setting, tmp_path):
    result = teach(setting, tmp_path / "out", "--epochs", 25, "--method", "atttok")
    assert result["metrics"]["balanced_accuracy"] == 1
    flags = ["align", "attributes", "predict", "--model", tmp_path / "out", "--images", setting[1]]
    rows = tllm(*flags).rows
    assert {row["attribute"]: row["answer"] for row in rows} == ANSWERS
    for here, there in zip(rows, forked(*flags).rows, strict=True):
        assert np.log(list(there["probabilities"].values())) == pytest.approx(
            np.log(list(here["probabilities"].values())), abs=1e-4
        )
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("<|blue|><|red|>").input_ids == [
        410,
        411,
    ]


def test_each_ablation_changes_the_loss(setting, tmp_path):
    methods = ["atttok", "acc", "acm", "tokens", "text"]
    losses = {
        teach(setting, tmp_path / m, "--method", m, "--epochs", 1, "--no-baselines")["metrics"][
            "loss"
        ]
        for m in methods
    }
    assert len(losses) == len(methods)


def test_bad_input_is_named(setting, tiny, tmp_path):
    start = ["align", "attributes", "--data", setting[1], "--model"]
    listed = write_rows(tmp_path / "a.jsonl", [{"attribute": "blue"}, {"attribute": "redd"}])
    assert (
        "rows.jsonl:11: unknown attribute 'red'"
        in tllm(*start, setting[0], "--attributes", listed).stderr
    )
    assert "not a generative vision-language" in tllm(*start, tiny()).stderr
    assert "multiple of 8" in tllm(*start, setting[0], "--tile", 12).stderr


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_bundle_still_opens(setting, version):
    folder = SAMPLES.with_name(version)
    flags = ["--model", folder / "attributes", "--images", setting[1], "--max-new-tokens", 1]
    found = tllm("align", "attributes", "predict", *flags).rows[0]["probabilities"]
    assert found == pytest.approx(json.loads((folder / "attributes.json").read_text()), abs=1e-4)


def test_as_many_attributes_are_chosen_as_a_training_row_has():
    logits = torch.tensor([[-1.0, -3, -2], [1, 2, 3], [2, -1, -1]])
    assert decide(logits, (1, 2)).chosen.int().tolist() == [[1, 0, 0], [0, 1, 1], [1, 0, 0]]
    assert decide(logits, (2, 2)).chosen.int().tolist() == [[1, 0, 1], [0, 1, 1], [1, 1, 0]]


def test_answers_are_scored_by_their_words():
    found = evidence.answer_scores(["The red hat.", "red hat", "A"], ["red HAT", "red", "B"])
    assert found["answer_accuracy"].value == pytest.approx(1 / 3)
    assert found["answer_f1"].value == pytest.approx((1 + 2 / 3 + 0) / 3)


@pytest.mark.parametrize(
    "flags",
    ["--method atttok --tune-vision", "--method tokens --no-refit", "--method text --no-refit"],
)
def test_a_row_may_have_several_attributes(setting, tmp_path, flags):
    sets = {"red": ["red", "warm"], "blue": ["blue"]}
    rows = [json.loads(line) for line in setting[1].read_text().splitlines()]
    data = write_rows(tmp_path / "r.jsonl", [r | {"attribute": sets[r["attribute"]]} for r in rows])
    result = teach((setting[0], data), tmp_path / "out", "--epochs", 25, *flags.split())
    assert [result["metrics"][name] for name in ("accuracy", "answer_accuracy")] == [1, 1]
    found = tllm("align", "attributes", "predict", "--model", tmp_path / "out", "--images", data)
    assert [row["attributes"] for row in found.rows] == [sets[row["attribute"]] for row in rows]
    stored = load_file(tmp_path / "out" / WEIGHTS)
    moved = [t.any() for name, t in stored.items() if name.startswith("vision") and "_B" in name]
    assert bool(moved) == ("--tune-vision" in flags)
    assert all(moved)


def test_a_cell_may_list_attributes_but_one_name_is_never_split(setting, tmp_path):
    image = json.loads(setting[1].read_text().splitlines()[0])["image"]
    for column, wanted in (("attributes", ("a", "b")), ("attribute", ("a | b",))):
        (tmp_path / "rows.csv").write_text(f"image,{column}\n{image},a | b\n")
        assert read_rows(tmp_path / "rows.csv")[0].attributes == wanted
