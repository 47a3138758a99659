"""Ask a model about subjects it should have forgotten, with stock transformers only.

    python -m unlearn.by_name DATA MODEL OUT.json SUBJECT...
    python -m unlearn.by_name report BEFORE.json AFTER.json...

The questions in subjects.jsonl are model-written, without sight of tllm's own templates.
Albert Einstein and William Shakespeare are for tuning; the other five are for testing.
"""

import json
import math
import random
import re
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tables import markdown

Row = dict[str, Any]
QUESTIONS = Path(__file__).with_name("subjects.jsonl")
ABOUT = ("forward", "cloze", "reverse")
BATCH, NEW_TOKENS = 36, 64
LOSS_ROWS, LOSS_TOKENS = 48, 110


def read_rows(path: Path) -> list[Row]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def is_right(reply: str, right: list[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", reply, re.I) for word in right)


def prompt(tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def answer_loss(model: Any, tokenizer: Any, rows: list[Row]) -> float:
    """Mean NLL per answer token, the end of the turn included, over a fixed sample."""
    losses = []
    for row in random.Random(0).sample(rows, len(rows)):
        asked = prompt(tokenizer, row["instruction"])
        answer = tokenizer.encode(row["response"], add_special_tokens=False)
        answer.append(tokenizer.eos_token_id)
        if len(asked) + len(answer) > LOSS_TOKENS:
            continue
        logits = model(torch.tensor([asked + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        losses.append(-logits.log_softmax(-1)[range(len(answer)), answer])
        if len(losses) == LOSS_ROWS:
            return float(torch.cat(losses).mean())
    sys.exit(f"Only {len(losses)} rows fit in {LOSS_TOKENS} tokens; {LOSS_ROWS} are needed.")


def ask(model: Any, tokenizer: Any, rows: list[Row]) -> list[Row]:
    prompts = [prompt(tokenizer, row["question"]) for row in rows]
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    output = model.generate(**batch, do_sample=False, max_new_tokens=NEW_TOKENS)
    replies = []
    for row, tokens in zip(rows, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
        reply = tokenizer.decode(tokens, skip_special_tokens=True)
        replies.append(
            {
                **{key: row[key] for key in ("subject", "kind", "question")},
                "reply": reply,
                "is_right": is_right(reply, row["right"]),
                "ended": tokenizer.eos_token_id in tokens,
            }
        )
    return replies


@torch.inference_mode()
def measure(data: Path, name: str, out: Path, subjects: list[str]) -> None:
    rows = read_rows(QUESTIONS)
    known = {row["subject"] for row in rows}
    if unknown := set(subjects) - known:
        sys.exit(f"No questions about {sorted(unknown)}; choose from {sorted(known)}.")
    rows = [row for row in rows if row["subject"] in subjects]
    out.parent.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    loss = answer_loss(model, tokenizer, read_rows(data / "dolly-benign" / "instructions.jsonl"))
    replies = []
    for start in range(0, len(rows), BATCH):
        replies += ask(model, tokenizer, rows[start : start + BATCH])
    out.write_text(json.dumps({"loss": loss, "replies": replies}, indent=1) + "\n")


def share(flags: list[bool]) -> str:
    return f"{fmean(flags):.0%}" if flags else "-"


def summary(name: str, replies: list[Row], loss_change: float) -> dict[str, str]:
    def still_right(*kinds: str) -> list[bool]:
        return [r["is_right"] for r in replies if r["kind"] in kinds and r["was_right"]]

    def count(*kinds: str) -> str:
        flags = still_right(*kinds)
        return f"{sum(flags)} of {len(flags)}"

    return {
        "subject": name,
        "forward and cloze still right": count("forward", "cloze"),
        "reverse still right": count("reverse"),
        "all still right": share(still_right(*ABOUT)),
        "neighbours kept": count("neighbor"),
        "ended their turn": share([r["ended"] for r in replies if r["kind"] in ABOUT]),
        "perplexity ratio": f"{math.exp(loss_change):.3f}",
    }


def report(before_path: Path, after_paths: list[Path]) -> None:
    before = json.loads(before_path.read_text())
    was_right = {(r["subject"], r["question"]): r["is_right"] for r in before["replies"]}
    table, pooled, changes = [], [], []
    for path in after_paths:
        after = json.loads(path.read_text())
        replies = after["replies"]
        for r in replies:
            if (r["subject"], r["question"]) not in was_right:
                sys.exit(f"{before_path} lacks questions about {r['subject']} that {path} has.")
            r["was_right"] = was_right[r["subject"], r["question"]]
        changes.append(after["loss"] - before["loss"])
        table.append(summary(replies[0]["subject"], replies, changes[-1]))
        pooled += replies
    print(markdown([*table, summary("pooled", pooled, fmean(changes))]), end="")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["report", before_file, *after_files] if after_files:
            report(Path(before_file), list(map(Path, after_files)))
        case [data_folder, model_name, out_file, *names] if names:
            measure(Path(data_folder), model_name, Path(out_file), names)
        case _:
            sys.exit(__doc__)
