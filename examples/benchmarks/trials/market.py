"""Market games: does an entrant gain by training for the users whom it can win?

Six equally large user types read Python code, Python's help, bank requests, film reviews, licences
and maths problems. Two distilgpt2 incumbents, with LoRA of rank 16, serve two types each, and
nobody serves the last two. An entrant has rank 1 and 30 steps of 12 rows, so it cannot learn
everything. Every scheme has the same rate, and nothing is tuned. The effect is the lead of
`gradient` over the plain mixture in the entry objective on held-out text, paired over three seeds.
"""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

import numpy as np

from inputs import read, write
from trials.trial import SMALL, Trial, cell

SOURCES = {
    "bank": ("banking77/train", "text"),
    "reviews": ("movie-sentences/polarity-train", "text"),
    "maths": ("gsm8k-sample/train", "question"),
}
INCUMBENTS = {"python": ("code", "help"), "everyday": ("bank", "reviews")}
SCHEMES, SEEDS = ("gradient", "resample", "mixture"), (1, 2, 3)
ENTRY = [
    "--platforms",
    3,
    "--steps",
    30,
    "--batch-size",
    12,
    "--lr",
    4e-3,
    "--lora-rank",
    1,
    "--limit",
    16,
]
SHARED = ["--model", SMALL, "--base-dtype", "bfloat16", "--dtype", "bfloat16"]


def texts(folder: Path) -> None:
    sources = {
        "code": sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py")),
        "licences": sorted(Path("/usr/share/common-licenses").iterdir()),
    }
    whole = {name: "\n".join(p.read_text() for p in paths) for name, paths in sources.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (whole | {"help": "\n".join(topics.values())}).items():
        words = text.split()
        pieces = sorted({" ".join(words[at : at + 24]) for at in range(0, len(words) - 24, 24)})
        rows = [{"text": piece} for piece in Random(0).sample(pieces, 720)]
        write(folder / f"{name}.jsonl", rows[:400])
        write(folder / f"{name}-incumbent.jsonl", rows[400:])


def main(trial: Trial) -> None:
    texts(at := trial.folder)
    for name, (file, field) in SOURCES.items():
        whole = [" ".join(row[field].split()[:24]) for row in read(trial.data / f"{file}.jsonl")]
        rows = [{"text": text} for text in Random(0).sample(whole, min(len(whole), 720))]
        trial.rows(name, rows[:400])
        trial.rows(f"{name}-incumbent", rows[400:])
    market = [
        flag
        for name in ("code", "help", "licences", *SOURCES)
        for flag in ("--data", f"{name}={at / name}.jsonl")
    ]
    for name, types in INCUMBENTS.items():
        data = trial.rows(
            name, [row for own in types for row in read(at / f"{own}-incumbent.jsonl")]
        )
        flags = ["--steps", 60, "--batch-size", 10, "--lr", 2e-3, "--lora-rank", 16]
        trial.tllm(name, "align", "sft", *SHARED, "--data", data, *flags)
        market += ["--incumbent", at / name]
    objectives, table = {}, []
    for scheme in SCHEMES:
        command = ["simulate-market", "enter", *SHARED, *market, *ENTRY, "--scheme", scheme]
        found = [trial.tllm(f"{scheme}-{s}", *command, "--seed", s)["metrics"] for s in SEEDS]
        objectives[scheme] = np.array([metrics["objective"] for metrics in found])
        table.append(
            {
                "`--scheme`": f"`{scheme}`",
                "Entry objective": cell(objectives[scheme]),
                "Adoption": cell((metrics["adoption"] for metrics in found), 2),
                "Welfare": cell((metrics["welfare"] for metrics in found), 4),
            }
        )
    leads = {
        "Entry objective of `gradient`, over the mixture": objectives["gradient"]
        - objectives["mixture"],
        "of `resample`": objectives["resample"] - objectives["mixture"],
    }
    trial.report(table, leads, SEEDS)


if __name__ == "__main__":
    main(Trial())
