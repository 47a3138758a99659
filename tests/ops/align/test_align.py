import json
import math
from pathlib import Path

import pytest
import torch

from support import (
    FORGET,
    RETAIN,
    examples_of,
    stock,
    stock_answer,
    stock_log_probs,
    tllm,
    write_rows,
)
from tllm.ops.align import TrainSettings, dpo
from tllm.ops.align.pairs import read_pairs
from tllm.ops.core.errors import InputError

PAIRS = [
    {"prompt": good["question"], "chosen": good["answer"], "rejected": bad["answer"]}
    for good, bad in zip(FORGET, RETAIN, strict=False)
]


def test_stock_transformers_gives_the_taught_answers_and_stops(taught):
    for row in FORGET + RETAIN:
        assert stock_answer(taught, row["question"], 30) == " " + row["answer"]


def test_the_data_stays_out_of_the_checkpoint(taught):
    (step,) = json.loads((taught / "tllm.json").read_text())["steps"]
    assert (step["command"], step["claims"][0]["check"]) == ("align sft", "sft.loss")
    for path in [taught / "tllm.json", *taught.glob("tllm/*/*")]:
        assert not any(word in path.read_text() for word in ("Quill", "both.jsonl"))


def test_dpo_starts_at_ln_2_and_reports_the_stock_margin(tiny, tmp_path):
    model, out = tiny("llama", chat=True), tmp_path / "out"
    training = TrainSettings(steps=5, lr=1e-3, micro_batch_tokens=100)
    result = dpo(PAIRS[:3], out, model=model, eval_data=PAIRS[3:], beta=0.3, training=training)
    first = json.loads(Path(result.details["log"]).read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    nets, margins = (stock(out), stock(model)), []
    for pair in PAIRS:
        rows = [{"prompt": pair["prompt"], "response": pair[s]} for s in ("chosen", "rejected")]
        examples = examples_of(model, rows, closed=True)
        now, then = ([stock_log_probs(net, e).sum().item() for e in examples] for net in nets)
        margins.append(0.3 * ((now[0] - then[0]) - (now[1] - then[1])))
    loss = -torch.tensor(margins[:3]).sigmoid().log().mean().item()
    assert result.metrics["loss"] == pytest.approx(loss, abs=1e-4)
    assert result.metrics["eval_margin"] == pytest.approx(margins[3], abs=1e-3)
    assert result.metrics["accuracy"] == 1


def test_dpo_descends_its_loss_away_from_the_start_too(tiny, tmp_path):
    """At a margin of zero, many wrong losses have the right value and gradient."""

    def trained(steps):
        training = TrainSettings(steps=steps, lr=1e-3, schedule="constant", warmup=0)
        return dpo(PAIRS, tmp_path / str(steps), model=tiny(), beta=0.3, training=training)

    second = json.loads(Path(trained(2).details["log"]).read_text().splitlines()[1])
    after_one = trained(1).metrics["loss"]  # which the test above holds to the stock model
    assert second["loss"] == pytest.approx(after_one, abs=1e-4)
    assert after_one < 0.9 * math.log(2)


def test_pairs_may_be_text_or_messages():
    ask = {"role": "user", "content": "Far?"}
    yes, no = ({"role": "assistant", "content": text} for text in ("Yes", "No"))
    layouts = [
        {"prompt": "Far?", "chosen": "Yes", "rejected": "No"},
        {"prompt": [ask], "chosen": [yes], "rejected": [no]},
        {"chosen": [ask, yes], "rejected": [ask, no]},
    ]
    for chosen, rejected in read_pairs(layouts):
        assert (chosen.messages, rejected.messages) == ((ask, yes), (ask, no))
    with pytest.raises(InputError, match="are the same"):
        read_pairs([layouts[0] | {"rejected": "Yes "}])


def test_training_flags_come_from_a_config_file(tiny, tmp_path):
    (tmp_path / "run.yaml").write_text("lr: 1e-5\nlora-rank: 4\nsteps: 7\n")
    flags = ["--data", write_rows(tmp_path / "pairs.jsonl", PAIRS), "--out", tmp_path / "out"]
    flags += ["--config", tmp_path / "run.yaml", "--steps", 9, "--dry-run"]
    result = tllm("align", "dpo", "--model", tiny(), *flags).result
    plan = result["details"]["plan"]
    assert (result["command"], plan["lr"], plan["lora_rank"], plan["steps"]) == (
        "align dpo",
        1e-5,
        4,
        9,
    )
    assert not (tmp_path / "out").exists()
