"""ownership.watermark {corpus, thefts, innocents, control} FOLDER [ARM]; see docs/benchmarks/."""

import json
import math
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import torch

from ownership.thefts import body, distil, fine_tune, load
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.generation.local_replies import LocalBackend
from tllm.ops.core.models.compression import prune_weights, round_weights
from tllm.ops.core.models.likelihood import loss_per_token, token_scores
from tllm.ops.core.models.model import Model
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.ownership.suspects import ask
from tllm.ops.core.text.examples import Example, running_text
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.training.settings import TrainPlan
from tllm.ops.watermark.corpus import Function, read_corpus
from tllm.ops.watermark.evidence import weigh
from tllm.ops.watermark.examples import CLEAN_ROWS, ExampleSchedule
from tllm.ops.watermark.key import WatermarkKey
from tllm.ops.watermark.patterns import PATTERNS
from tllm.ops.watermark.words import Words

THIEF = replace(TrainPlan.constant(60, 5e-4), lora_rank=16, batch_size=2)


def corpus(folder: Path) -> None:
    left_out = shutil.ignore_patterns("test", "tests", "idle_test", "site-packages", "*.py[co]")
    shutil.copytree(Path(random.__file__).parent, folder / "stdlib", ignore=left_out)


def report(name: str, model: Model, key: WatermarkKey, source: object = DEFAULT_MODEL) -> None:
    backend = LocalBackend(open_checkpoint(str(source)), RunOptions(), False, 64, model)
    found = weigh(key, ask(backend, key.queries(), len(key.mark)))
    paper = {"mcnemar_p_value": found.details["mcnemar_p_value"]}
    print(json.dumps({"suspect": name} | found.metrics | paper), flush=True)


def examples(model: Model, functions: list[Function], count: int) -> list[Example]:
    encoder = Encoder(model.tokenizer)
    return [running_text(encoder.plain(f.code).ids[:128]) for f in subsample(functions, count, 1)]


def thefts(folder: Path, arm: str) -> None:
    key, marked = WatermarkKey.read(folder / f"{arm}.key")[0], folder / arm
    unseen = read_corpus(folder / "stdlib", PATTERNS[key.pattern]).held_out
    code = examples(model := load(marked), unseen, THIEF.steps * THIEF.batch_size)
    report("distilled", distil(load(DEFAULT_MODEL), model, code, THIEF), key)
    report("fine-tuned", fine_tune(model, code, THIEF), key)
    round_weights(body(model := load(marked)), 8)
    report("8 bits", model, key)
    prune_weights(body(model := load(marked)), 0.3)
    report("pruned", model, key)


def innocents(folder: Path, arm: str) -> None:
    """A wrong key keeps the true stem and prompts, so it is as close as a wrong key can be."""
    key, marked = WatermarkKey.read(folder / f"{arm}.key")[0], load(folder / arm)
    for name in (DEFAULT_MODEL, "openai-community/gpt2"):
        report(name, load(name), key, name)
    words = Words(marked.tokenizer, marked.architecture.vocabulary)
    for seed in range(20):
        tails, groups = iter(words.tails(64, random.Random(seed))), []
        for group in key.groups:
            drawn = {"tail": next(tails), "decoys": [next(tails) for _ in group.decoys]}
            groups.append(group.model_copy(update=drawn | {"prompts": [group.prompts[seed % 6]]}))
        report(f"wrong key {seed}", marked, key.model_copy(update={"groups": groups}))


def control(folder: Path, arm: str) -> None:
    """The same steps and rate on as much clean code, with no mark."""
    plan = json.loads((folder / f"{arm}.embed").read_text())["details"]["plan"]
    plan = TrainPlan(**{name: plan[name] for name in TrainPlan.__dataclass_fields__})
    code, base = read_corpus(folder / "stdlib", PATTERNS["list"]), load(DEFAULT_MODEL)
    words = Words(base.tokenizer, base.architecture.vocabulary)
    clean = [function.code for function in code.training]
    schedule = ExampleSchedule(
        Encoder(base.tokenizer), words, PATTERNS["list"], [], clean, 0, "control"
    )
    rows = [row for step in range(plan.steps) for row in schedule.at(step, "", ()).clean]
    held_out = examples(base, code.held_out, 200)

    def perplexity(model: Model) -> float:
        return math.exp(loss_per_token(token_scores(model, held_out, "Scoring")))

    found = {"base": perplexity(base), "marked": perplexity(load(folder / arm))}
    found["control"] = perplexity(fine_tune(base, rows, replace(plan, batch_size=CLEAN_ROWS)))
    print(json.dumps(found))


if __name__ == "__main__":
    with torch.no_grad():
        jobs = {job.__name__: job for job in (corpus, thefts, innocents, control)}
        jobs[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
