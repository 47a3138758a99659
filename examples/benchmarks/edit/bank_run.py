"""Edit CounterFact facts, and score them with stock transformers.

edit.bank_run DATA results/bank-MODEL-COUNT-SHAPE-HISTORY.json [flags of edit.statement_score]

SHAPE is `grow` or `fixed`. HISTORY is one `batch`, ten `rounds`, or a batch and then a `sync` that
changes one target. The checkpoint, the facts and the replies stay in a folder beside the result.
"""

import json
import shutil
import sys
from pathlib import Path

from edit.data import select, statements
from edit.faq_run import run
from edit.run import MODELS, edit
from edit.statement_score import sampled
from inputs import Row, read, write

SHAPES = {"grow": ["--grow"], "fixed": []}
ROUNDS = 10


def change_one(rows: list[Row]) -> str:
    """Give the first fact of the scorer's sample another target, and return its prompt."""
    facts = statements(rows)
    [chosen] = sampled(facts, 1, seed=0)
    other = next(f for f in facts if f.relation == chosen.relation and f.target != chosen.target)
    rows[facts.index(chosen)]["requested_rewrite"]["target_new"]["str"] = other.target
    return chosen.prompt


def measures(result: Row) -> Row:
    return {
        **{key: result[key] for key in ("wall_seconds", "cpu_seconds", "metrics")},
        **{key: result["details"].get(key) for key in ("peak_memory_bytes", "stages")},
    }


def main(data: Path, target: Path, scoring: list[str]) -> None:
    _, name, count, shape, history = target.stem.split("-")
    size = int(count) // {"batch": 1, "rounds": ROUNDS, "sync": 1}[history]
    rows, folder = select(data, "counterfact", int(count)), target.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    # A few CounterFact prompts look like questions.
    model, flags, steps = MODELS[name], ["--no-chat", *SHAPES[shape]], []

    def step(facts: list[Row], *more: str) -> None:
        nonlocal model
        result = edit(model, facts, folder / f"model-{len(steps)}", [*flags, *more])
        if steps:
            shutil.rmtree(model)
        model = result["output"]
        steps.append(measures(result))

    for start in range(0, len(rows), size):
        step(rows[start : start + size])
    if changed := history == "sync" and change_one(rows):
        step(rows, "--sync")
    record = {"run": target.stem, "output": model, "steps": steps}
    facts, replies = folder / "facts.jsonl", folder / "replies.jsonl"
    write(facts, rows)
    write(folder / "steps.jsonl", steps)  # the times outlive a failure in scoring
    files = [MODELS[name], model, facts, data, "--replies", replies]
    record |= run("-m", "edit.statement_score", *files, "--speed", *scoring)
    if changed:
        record["changed"] = next((row for row in read(replies) if row["prompt"] == changed), None)
    target.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
