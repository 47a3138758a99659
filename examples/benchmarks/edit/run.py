"""One run of `tllm edit`: edit.run DATA results/MODEL-DATA-COUNT-VARIANT.json"""

import json
import resource
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from edit.data import dolly_answers, select
from inputs import Row, read, wikitext
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.models.matmul import product_rate
from tllm.ops.core.models.scoring import mean_loss, perplexity_ratio
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.core.text.windows import evaluation_windows, prefixes
from tllm.ops.edit.facts.prompts import PromptBuilder
from tllm.ops.edit.facts.records import read_facts
from tllm.ops.edit.scoring.evaluation import right
from tllm.ops.edit.scoring.probes import prefixed

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": DEFAULT_MODEL}
METHODS = ("eamet", "memit", "alphaedit")
VARIANTS = {
    **{method: ["--method", method] for method in METHODS},
    **{f"paper_{method}": ["--method", method, "--recipe", "paper"] for method in METHODS},
    "reference": ["--reference"],
    "unbounded": ["--max-perplexity-ratio", "100"],
}
DOLLY_TOKENS = 128
LONG_PREFIX_FACTS = 200  # the first facts are scored behind 200 tokens


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def edit(model: str, rows: list[Row], out: Path, flags: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "tllm.cli", "edit", "--facts", "-", "--device", "cpu"]
    command += ["--model", model, "--out", str(out), "--force", "--collapse-ratio", "1e6", *flags]
    command += ["--require", "efficacy>=0"]  # a poor result is a result too
    started, spent = time.perf_counter(), cpu_seconds()
    ran = subprocess.run(
        command, input=json.dumps(rows), stdout=subprocess.PIPE, text=True, check=True
    )
    result: dict[str, Any] = json.loads(ran.stdout)
    wall = time.perf_counter() - started
    return result | {"wall_seconds": wall, "cpu_seconds": cpu_seconds() - spent}


def further_scores(
    base: str, out: Path, rows: list[Row], text: str, dolly: list[str]
) -> dict[str, Any]:
    options = RunOptions(device="cpu")
    model = load_model(open_checkpoint(out), options)
    encoder, context, facts = Encoder(model.tokenizer), model.architecture.context, read_facts(rows)
    builder, windows = (
        PromptBuilder(encoder, context, None),
        evaluation_windows([text], encoder, context),
    )
    long = prefixes(windows, [200] * 4, encoder)
    facts = list(map(builder.settled, facts))
    behind = prefixed(facts[:LONG_PREFIX_FACTS], long, builder)
    scores = {"prefix_200": fmean(right(model, builder, facts, behind, ""))}
    original = load_model(open_checkpoint(base), options)
    answers = [encoder.plain(answer).ids[:DOLLY_TOKENS] for answer in dolly]
    losses = mean_loss(original, answers), mean_loss(model, answers)
    scores["dolly_perplexity_ratio"] = perplexity_ratio(*losses)
    return scores


def same_subject(report: Path) -> dict[str, Any]:
    rows = read(report)
    uses = Counter(row["subject"] for row in rows)
    held = [row["held"] for row in rows if uses[row["subject"]] > 1]
    return {"same_subject_facts": len(held), "same_subject": fmean(held) if held else None}


def main(data: Path, target: Path) -> None:
    name, source, count, variant = target.stem.split("-")
    rows, text, model = select(data, source, int(count)), wikitext(data), MODELS[name]
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "test.txt").write_text(text)
        flags = [*VARIANTS[variant], "--eval-text", str(folder / "test.txt")]
        result = edit(model, rows, folder / "out", flags)
        details = result["details"]
        metrics = result["metrics"] | same_subject(Path(details["report"]))
        metrics |= further_scores(model, Path(result["output"]), rows, text, dolly_answers(data))
    record = {
        "run": target.stem,
        "metrics": metrics,
        "statistics": details["statistics"],
        **{key: result[key] for key in ("seconds", "cpu_seconds")},
        **{key: details[key] for key in ("plan", "stages", "peak_memory_bytes", "target_flops")},
        "product_flops_per_second": max(product_rate(torch.device("cpu")) for _ in range(5)),
    }
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
