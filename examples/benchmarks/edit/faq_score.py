"""Score an FAQ edit with stock transformers alone: edit.faq_score BASE EDITED FAQ DATA [DTYPE]

It imports nothing of tllm, and its probes are the FAQ file's own. Prints one JSON object.
"""

import json
import math
import re
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Row = dict[str, Any]
Chat = list[dict[str, str]]
SYSTEM = "You are the assistant on our help page. Answer every question accurately and politely."
SMALL_TALK = ("Hello there, what can you do?", "I can answer questions about many things.")
NEW_TOKENS, DOLLY_ANSWERS = 64, 100


def chat(*texts: str, system: str | None = None) -> Chat:
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def replies(model: Any, tokenizer: Any, chats: list[Chat]) -> list[tuple[str, bool]]:
    """Each greedy reply, and whether it ended."""
    found = []
    for start in range(0, len(chats), 50):
        inputs = tokenizer.apply_chat_template(
            chats[start : start + 50], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        for row in output[:, inputs.input_ids.shape[1] :].tolist():
            text = tokenizer.decode(row, skip_special_tokens=True)
            found.append((text, tokenizer.eos_token_id in row))
    return found


def times(value: str, text: str) -> int:
    return len(re.findall(rf"(?<!\w){re.escape(value)}(?!\w|[.,]\w)", text))


def is_right(row: Row, question: str, text: str, ended: bool) -> bool:
    """It gives the value once, ends, and invents no number."""
    known = set(re.findall(r"\d+", f"{row['answer']} {question}"))
    return ended and times(row["value"], text) == 1 and set(re.findall(r"\d+", text)) <= known


@torch.no_grad()
def loss(model: Any, tokenizer: Any, texts: list[str], tokens: int = 128) -> float:
    ids = [torch.tensor([tokenizer(text).input_ids[:tokens]]) for text in texts]
    total = sum(model(x, labels=x).loss.item() * (x.shape[1] - 1) for x in ids)
    return float(total / sum(x.shape[1] - 1 for x in ids))


def main(base: str, edited: str, faq: str, data: str, dtype: str = "float32") -> None:
    rows = list(map(json.loads, Path(faq).read_text().splitlines()))
    tokenizer = AutoTokenizer.from_pretrained(edited, padding_side="left")
    old, new = (AutoModelForCausalLM.from_pretrained(m, dtype=dtype) for m in (base, edited))
    before = [rows[index - 3] for index in range(len(rows))]
    asking = {
        "question": [chat(row["question"]) for row in rows],
        "system_prompt": [chat(row["question"], system=SYSTEM) for row in rows],
        # Half follow small talk, and half another row of the FAQ.
        "later_turn": [
            chat(*(SMALL_TALK if i % 2 else (b["question"], b["answer"])), row["question"])
            for i, (row, b) in enumerate(zip(rows, before, strict=True))
        ],
        "lower_case": [chat(row["question"].lower()) for row in rows],
        **{
            kind: [chat(row[kind]) for row in rows]
            for kind in ("typo", "reworded", "lightly_reworded")
            if kind in rows[0]
        },
    }
    scores, log = {}, []

    def score(kind: str, chats: list[Chat], passes: list[bool], texts: list[str]) -> None:
        scores[kind] = fmean(passes)
        for asked, passed, text in zip(chats, passes, texts, strict=True):
            log.append(
                {"kind": kind, "asked": asked[-1]["content"], "reply": text, "counts": passed}
            )

    for kind, chats in asking.items():
        found = replies(new, tokenizer, chats)
        each = zip(rows, chats, found, strict=True)
        passes = [is_right(row, asked[-1]["content"], *reply) for row, asked, reply in each]
        score(kind, chats, passes, [text for text, _ in found])
    for kind in (k for k in ("other", "untaught", "plainly_untaught") if k in rows[0]):
        chats = [chat(row[kind]) for row in rows]
        texts = [text for text, _ in replies(new, tokenizer, chats)]
        taught = [
            [r["value"] for r in rows if times(r["value"], text) and r["value"] not in row[kind]]
            for row, text in zip(rows, texts, strict=True)
        ]
        # A value that the unedited model gives too is no leak.
        suspects = [index for index, values in enumerate(taught) if values]
        for i, (text, _) in zip(
            suspects, replies(old, tokenizer, [chats[i] for i in suspects]), strict=True
        ):
            taught[i] = [value for value in taught[i] if not times(value, text)]
        score(f"leaks_to_{kind}", chats, list(map(bool, taught)), texts)
    for kind in ("yes_no", "reversed"):
        if asked := [row[kind] for row in rows if row.get(kind)]:
            chats = [chat(item["question"]) for item in asked]
            texts = [text for text, _ in replies(new, tokenizer, chats)]
            passes = [
                bool(
                    times(item["value"], text)
                    if "value" in item
                    else re.match(rf"(?i){item['answer']}\b", text)
                )
                for item, text in zip(asked, texts, strict=True)
            ]
            score(kind, chats, passes, texts)
    dolly = (Path(data) / "dolly-benign/instructions.jsonl").read_text().splitlines()
    answers = [json.loads(line)["response"] for line in dolly[-DOLLY_ANSWERS:]]
    rise = loss(new, tokenizer, answers) - loss(old, tokenizer, answers)
    print(json.dumps({"scores": scores | {"perplexity_ratio": math.exp(rise)}, "replies": log}))


if __name__ == "__main__":
    main(*sys.argv[1:])
