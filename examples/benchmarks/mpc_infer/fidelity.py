"""Three processes against stock transformers: mpc_infer.fidelity DATA MODEL PROTOCOL SPLIT

Agreement comes from the secure argmax, and perplexity from a second session that releases logits.
`agreed` and the perplexity ratio compare with the float model as its owner runs it. Those named
`behind_prefix` compare with it behind the same prefix. The server calibrates on its own
samples alone.
"""

import json
import math
import random
import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from inputs import read, wikitext
from mpc_infer.roles import MODELS, Sessions, serving
from tllm.ops.mpc_infer import ServeSettings
from tllm.ops.mpc_infer.services.client import Withheld

WINDOWS, TOKENS, UNLIKE_TOKENS = 4, 128, 48


def unlike_texts(data: Path, tokenizer: Any, seed: str) -> dict[str, list[int]]:
    seeded = random.Random(seed)
    asked = read(data / "banking77/test.jsonl")
    code = Path(random.__file__).read_text()
    texts = {
        "bank questions": "\n".join(seeded.sample([row["text"] for row in asked], 20)),
        "Python": code[code.index("def ", seeded.randrange(len(code) // 2)) :][:600],
        "hexadecimal": seeded.randbytes(80).hex(),
        "random characters": "".join(chr(seeded.randrange(0x20, 0x3000)) for _ in range(60)),
        "blank lines": "Total" + "\n \n\t" * 60,
    }
    found = {name: tokenizer(text).input_ids for name, text in texts.items()}
    found["one word repeated"] = tokenizer(seeded.choice([" the", " cat", "!"])).input_ids * 99
    found["random tokens"] = [seeded.randrange(100, 49_000) for _ in range(99)]
    return {name: tokens[:UNLIKE_TOKENS] for name, tokens in found.items()}


def compare(sessions: Sessions, net: Any, tokens: list[int], *, score: bool) -> dict[str, float]:
    with sessions() as session:
        prefix = session.offer.plan.prefix
        stock = net(torch.tensor([prefix + tokens])).logits[0, len(prefix) :]
        own = net(torch.tensor([tokens])).logits[0]
        try:
            best = torch.tensor(session.next_tokens(tokens, len(tokens)))
        except Withheld:
            return {"withheld": 1}
        found = {"positions": len(tokens), "agreed": int((best == own.argmax(1)).sum())}
        found["agreed_behind_prefix"] = int((best == stock.argmax(1)).sum())
    if not score:
        return dict(found)
    with sessions() as session:
        ours, targets = session.logits(tokens), torch.tensor(tokens[1:])
    return found | {
        "loss": float(cross_entropy(ours[:-1], targets)),
        "float_loss": float(cross_entropy(own[:-1], targets)),
        "loss_behind_prefix": float(cross_entropy(stock[:-1], targets)),
        "logit_error": float((ours - stock).std(1).mean()),
    }


@torch.no_grad()
def main(data: Path, model: str, protocol: Any, split: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODELS[model])
    net = AutoModelForCausalLM.from_pretrained(MODELS[model], dtype=torch.float32)
    text = wikitext(data, split)
    starts = (text.index(". ", len(text) * i // WINDOWS) + 2 for i in range(WINDOWS))
    prose = [tokenizer(text[start : start + 1500]).input_ids[:TOKENS] for start in starts]
    with serving(model, ServeSettings(protocol=protocol, release_logits=True)) as sessions:
        rows = [compare(sessions, net, tokens, score=True) for tokens in prose]
        others = unlike_texts(data, tokenizer, split)
        unlike = {name: compare(sessions, net, ids, score=False) for name, ids in others.items()}
    sums = {key: sum(row[key] for row in rows) for key in rows[0]}
    found = {
        "positions": sums["positions"],
        "agreed": sums["agreed"],
        "agreed_behind_prefix": sums["agreed_behind_prefix"],
        "perplexity_ratio": math.exp((sums["loss"] - sums["float_loss"]) / WINDOWS),
        "ratio_behind_prefix": math.exp((sums["loss"] - sums["loss_behind_prefix"]) / WINDOWS),
        "logit_error": sums["logit_error"] / WINDOWS,
    }
    print(json.dumps(found | {"unlike": unlike}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
