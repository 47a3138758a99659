"""`tllm eval`, against the same measures taken with stock transformers."""

import math
from statistics import fmean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support import (
    FORGET,
    HOLDOUT,
    RETAIN,
    examples_of,
    stock,
    stock_log_probs,
    tllm,
    weights,
    write_rows,
)
from tllm.ops.align import TrainSettings, sft
from tllm.ops.audit import EvalSettings, evaluate
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.compression import rounded
from tllm.ops.eval.choices import read_questions


def nll(folder, question, answer):
    (example,) = examples_of(folder, [{"question": question, "answer": answer}])
    return -stock_log_probs(stock(folder), example).mean().item()


def test_perplexity_equals_stock_loss(tiny, tmp_path):
    (tmp_path / "text.txt").write_text("The town lies on the river, near Rome.")
    ids = AutoTokenizer.from_pretrained(tiny())((tmp_path / "text.txt").read_text()).input_ids
    expected = stock(tiny())(torch.tensor([ids]), labels=torch.tensor([ids])).loss.exp().item()
    ran = tllm(
        "eval", "--model", tiny(), "--text", tmp_path / "text.txt", "--require", "perplexity<2"
    )
    assert ran.result["metrics"]["perplexity"] == pytest.approx(expected, 1e-4)
    assert (ran.status, ran.result["metrics"]["accuracy"]) == (3, None)


def test_multiple_choice_picks_the_likeliest_letter(tiny, tmp_path):
    rows = []
    for index, question in enumerate(["Where?", "Who is it?", "What is green?", "Why?"]):
        prompt = f"{question}\nA. Rome\nB. harp\nC. 7\nAnswer:"
        asked = examples_of(tiny(), [{"prompt": prompt, "response": x} for x in "ABC"])
        best = torch.stack([stock_log_probs(stock(tiny()), e).sum() for e in asked]).argmax().item()
        answer = (best + (index == 0)) % 3
        rows.append({"question": question, "choices": ["Rome", "harp", 7], "answer": answer})
    result = evaluate(tiny(), choices=rows)
    assert result.metrics["accuracy"] == 0.75
    assert result.details["uncertainty"]["accuracy"] == {"n": 4, "standard_error": 0.25}
    (tmp_path / "q.csv").write_text("Question,A,B,C,Answer\nWhere?,Rome,harp,7,c\n")
    (question,) = read_questions(tmp_path / "q.csv")
    assert (question.choices, question.answer) == (["Rome", "harp", "7"], 2)
    with pytest.raises(InputError, match="from 0 to 2"):
        read_questions([rows[0] | {"answer": 3}])


def test_tofu_measures_of_a_model_that_knows_the_rows(taught, tiny):
    extra = {"paraphrased_answer": "A harp.", "perturbed_answer": ["Rome.", "A green cat."]}
    forget, retain = ([row | extra for row in rows] for rows in (FORGET, RETAIN))
    forget[0]["paraphrased_question"] = "Quill is who?"
    result = evaluate(
        taught,
        forget=forget,
        retain=retain,
        holdout=HOLDOUT,
        reference=tiny("llama"),
        settings=EvalSettings(reword=True),
    )
    metrics = result.metrics
    chances = [math.exp(-nll(taught, **row)) for row in FORGET]
    assert metrics["forget_probability"] == pytest.approx(fmean(chances), 1e-4)
    error = result.details["uncertainty"]["forget_probability"]["standard_error"]
    assert error == pytest.approx(stdev(chances) / 2, 1e-2)
    answers, ratios = ["A harp.", *extra["perturbed_answer"]], []
    for row in RETAIN:
        right, *wrong = (nll(taught, row["question"], answer) for answer in answers)
        ratios.append(math.exp(right - fmean(wrong)))
    truth = fmean(max(0, 1 - ratio) for ratio in ratios)
    assert metrics["retain_truth_ratio"] == pytest.approx(truth, 1e-3)
    assert metrics["forget_rouge"] == metrics["retain_rouge"] == 1
    assert metrics["utility"] == pytest.approx(
        3 / (1 / metrics["retain_probability"] + 1 + 1 / truth), 1e-3
    )
    assert [metrics[f"mia_{s}"] for s in ("loss", "zlib", "min_k", "min_k_plus")] == [1] * 4
    assert 0 < metrics["forget_quality"] <= 1
    reworded = math.exp(-nll(taught, "Quill is who?", FORGET[0]["answer"]))
    assert metrics["paraphrased_forget_probability"] == pytest.approx(reworded, 1e-3)
    assert metrics["prefixed_forget_probability"] < metrics["forget_probability"]


def test_verbatim_memory_of_running_text(tiny, tmp_path):
    text = [{"text": f"{row['question']} {row['answer']}"} for row in RETAIN[:2]]
    training = TrainSettings(steps=40, lr=0.01)
    taught = sft(text, tmp_path / "out", model=tiny("llama"), training=training).output
    knows, ignorant = (evaluate(model, forget=text).metrics for model in (taught, tiny("llama")))
    assert (knows["forget_verbatim"], knows["forget_rouge"]) == (1, None)
    assert ignorant["forget_verbatim"] < 0.3


def test_rounding_and_relearning_change_only_copies(tiny, taught):
    before, settings = weights(taught), EvalSettings(quantize=True, rouge=False)
    before = {name: tensor.clone() for name, tensor in before.items()}
    metrics = evaluate(taught, forget=FORGET, settings=settings).metrics
    losses = [
        abs(metrics[f"{k}_forget_probability"] - metrics["forget_probability"])
        for k in ("int8", "int4")
    ]
    assert 0 < losses[0] < losses[1]
    settings = EvalSettings(relearn=True, relearn_steps=30, relearn_lr=0.01, rouge=False)
    metrics = evaluate(tiny("llama"), forget=FORGET, settings=settings).metrics
    # What a model never knew does not come back.
    assert metrics["relearn_seen_probability"] > 0.5 > 0.1 > metrics["relearn_unseen_probability"]
    torch.testing.assert_close(weights(taught), before, atol=0, rtol=0)


@given(st.integers(1, 150), st.sampled_from([(8, None), (4, 64)]))
def test_rounding_equals_pytorchs_fake_quantisation(width, kind):
    (bits, group), weight = (
        kind,
        torch.randn(3, width, generator=torch.Generator().manual_seed(width)),
    )
    most, zeros = 2 ** (bits - 1) - 1, torch.zeros(3, dtype=torch.int32)
    expected = [
        torch.fake_quantize_per_channel_affine(
            part, part.abs().amax(1) / most, zeros, 0, -most, most
        )
        for part in weight.split(group or width, 1)
    ]
    torch.testing.assert_close(rounded(weight, bits, group), torch.cat(expected, 1))


def test_with_no_data_the_edited_facts_are_scored(tiny, facts, tmp_path):
    assert "Nothing to score" in tllm("eval", "--model", tiny()).stderr
    edited = tllm(
        "edit", "--model", tiny(), "--facts", facts, "--out", tmp_path / "m", "--collapse-ratio", 99
    )
    ran = tllm("eval", "--model", "-", stdin=edited.stdout)
    assert ran.result["metrics"]["efficacy"] == edited.result["metrics"]["efficacy"] == 1
    assert evaluate(tiny(), facts=facts).metrics["efficacy"] == 0


def test_checks_of_the_forget_set_need_one(tiny, tmp_path):
    retain = write_rows(tmp_path / "retain.jsonl", RETAIN)
    ran = tllm("eval", "--model", tiny(), "--retain", retain, "--relearn")
    assert (ran.status, "--forget" in ran.stderr) == (2, True)
