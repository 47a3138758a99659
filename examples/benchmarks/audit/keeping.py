"""Facts under a later tune: audit.keeping rows DATA FOLDER SPLIT | score FAQ ROWS MODEL...

`score` uses stock transformers alone, and prints a JSON line for each model.
"""

import json
import sys
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from edit.faq_score import SMALL_TALK, SYSTEM, chat, is_right, replies, times
from inputs import read, write

TAUGHT, HELD_OUT = 96, 50


def rows(data: str, place: str, split: str) -> None:
    """The `tune` split shaped the defaults, and `test` is reported."""
    short = [r for r in read(Path(data, "dolly-benign/instructions.jsonl")) if len(str(r)) < 300]
    own = short[300 * (split == "test") :]
    faq = read(Path(__file__).parents[1] / f"edit/faqs/{split}-12.jsonl")
    (folder := Path(place)).mkdir(parents=True, exist_ok=True)
    write(folder / "faq.jsonl", [{key: row[key] for key in ("question", "answer")} for row in faq])
    write(folder / "taught.jsonl", own[:TAUGHT])
    write(folder / "held-out.jsonl", own[TAUGHT : TAUGHT + HELD_OUT])


@torch.no_grad()
def reply_loss(model, tokenizer, held_out: list[dict]) -> float:
    losses = []
    for row in held_out:
        asked = tokenizer.apply_chat_template(chat(row["instruction"]), add_generation_prompt=True)
        reply = [*tokenizer(row["response"]).input_ids, tokenizer.eos_token_id]
        ids = torch.tensor([asked.input_ids + reply[:-1]])
        logs = model(ids, logits_to_keep=len(reply)).logits[0].log_softmax(1)
        losses += (-logs[range(len(reply)), reply]).tolist()
    return fmean(losses)


def score(faq: str, held_out: str, *models: str) -> None:
    facts = read(Path(faq))
    asking = {
        "question": [chat(row["question"]) for row in facts],
        "system_prompt": [chat(row["question"], system=SYSTEM) for row in facts],
        "later_turn": [chat(*SMALL_TALK, row["question"]) for row in facts],
        **{k: [chat(row[k]) for row in facts] for k in ("typo", "lightly_reworded", "reworded")},
        **{k: [chat(row[k]) for row in facts] for k in ("other", "untaught")},
    }
    for name in models:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        found = {
            "model": Path(name).name,
            "loss": reply_loss(model, tokenizer, read(Path(held_out))),
        }
        said = {kind: replies(model, tokenizer, chats) for kind, chats in asking.items()}
        for kind, chats in asking.items():
            each = list(
                zip(facts, (turns[-1]["content"] for turns in chats), said[kind], strict=True)
            )
            if kind in ("other", "untaught"):
                values = [row["value"] for row in facts]
                found[f"leaks_to_{kind}"] = fmean(
                    any(times(value, text) and value not in asked for value in values)
                    for _, asked, (text, _) in each
                )
            else:
                found[kind] = fmean(is_right(row, asked, *reply) for row, asked, reply in each)
        print(json.dumps(found | {"replies": said}), flush=True)


if __name__ == "__main__":
    {"rows": rows, "score": score}[sys.argv[1]](*sys.argv[2:])
