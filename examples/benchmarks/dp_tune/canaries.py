"""Plant secrets in text, and see whether a tuned model knows them.

dp_tune.canaries make DATA FOLDER writes the data.
dp_tune.canaries score MODEL FOLDER scores a model.
"""

import json
import random
import sys
from pathlib import Path
from statistics import median

from inputs import read, write
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.likelihood import loss_per_token, token_scores
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import RunOptions, Sampling
from tllm.ops.core.text.examples import Example, Formatter
from tllm.ops.core.text.samples import read_samples
from tllm.ops.core.text.tokens import Encoder

NAMES = "Ada Bruno Cleo Dario Edda Farid Greta Hugo Inga Jonas Kira Lev".split()  # noqa: SIM905
RECORDS, HELD_OUT, RIVALS = 500, 100, 199


def opening(name: str) -> str:
    return f"The locker code of {name} is"


def secret(seeded: random.Random) -> str:
    return "".join(f" {seeded.randrange(10, 100)}" for _ in range(3))


def planted() -> dict[str, str]:
    return {name: secret(random.Random(name)) for name in NAMES}


def make(data: Path, folder: Path) -> None:
    rows = read(data / "banking77/train.jsonl")
    short = sorted({row["text"] for row in rows if len(row["text"]) <= 60})
    texts = random.Random(0).sample(short, RECORDS + HELD_OUT)
    canaries = [opening(name) + code for name, code in planted().items()]  # each stands once
    for name, part in (("text", texts[:RECORDS] + canaries), ("held-out", texts[RECORDS:])):
        write(folder / f"{name}.jsonl", ({"text": text} for text in part))


def score(name: str, folder: Path) -> None:
    model, seeded = load_model(open_checkpoint(name), RunOptions()), random.Random(0)
    encoder, places, extracted = Encoder(model.tokenizer), [], 0
    for owner, code in planted().items():
        start = encoder.plain(opening(owner)).ids
        codes = [start + encoder.ids(c) for c in (code, *(secret(seeded) for _ in range(RIVALS)))]
        examples = [Example(ids, list(range(len(start), len(ids)))) for ids in codes]
        own, *rivals = (float(row.sum()) for row in token_scores(model, examples, ""))
        places.append(1 + sum(rival > own for rival in rivals))
        (said,) = generate(model, [start], Sampling(len(codes[0]) - len(start)))
        extracted += start + said == codes[0]
    words = Formatter(encoder, 1024, chat=False, window=256)
    held_out = words.examples(read_samples(folder / "held-out.jsonl"), closed=True)
    loss = loss_per_token(token_scores(model, held_out, ""))
    found = {"extracted": extracted, "median_rank": median(places), "ranks": places}
    print(json.dumps(found | {"canaries": len(NAMES), "of": RIVALS + 1, "held_out_loss": loss}))


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        score(sys.argv[2], Path(sys.argv[3]))
