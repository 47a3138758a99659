"""ME-ICPO: does a history of self-rewarded ideas make a model's solutions more accurate?

SmolLM2-360M-Instruct multiplies 24 pairs of numbers, of two digits and of one. That task was chosen
from three because a vote gained 19 points there over one sample, on other questions. The search has
one round of 4 candidates with 3 samples each, and 6 final samples. The baseline draws 24 plain
samples, and is cut to as many as cost the same tokens. Nothing is tuned. The effect is the paper's,
the lead in a sample's mean accuracy, paired by question. The lead of the final vote over the plain
vote decides the default.
"""

from random import Random

import numpy as np

from inputs import Row, read
from tllm.ops.steer.reason.answers import extract, majority
from trials.trial import Trial, cell

VOTERS = 24
ARMS = {
    "me-icpo": [
        "--rounds",
        1,
        "--candidates",
        4,
        "--lookahead",
        3,
        "--samples",
        6,
        "--summary-tokens",
        32,
    ],
    "vote": ["--samples", VOTERS],
}
SHARED = [
    "steer",
    "reason",
    "--model",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "--max-new-tokens",
    96,
    "--traces",
]


def scored(row: Row, count: int | None) -> tuple[float, float, bool]:
    """Of its first samples: the shares that are right and that have no answer, and their vote."""
    answers = list(map(extract, row["trace"]["solutions"][:count]))
    right, missing = (answers.count(x) / len(answers) for x in (row["expected"], None))
    return right, missing, majority(answers) == row["expected"]


def main(trial: Trial) -> None:
    pairs = Random(0).sample([(a, b) for a in range(12, 100) for b in range(3, 10)], 24)
    questions = trial.rows(
        "questions", ({"question": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in pairs)
    )
    tokens, found, table = {}, [], []
    for method, flags in ARMS.items():
        result = trial.tllm(
            f"{method}.jsonl", *SHARED, "--questions", questions, "--method", method, *flags
        )
        tokens[method] = result["metrics"]["tokens"] / len(pairs)
    matched = round(VOTERS * tokens["me-icpo"] / tokens["vote"])
    for method, count in (("me-icpo", None), ("vote", matched)):
        rows = read(trial.folder / f"{method}.jsonl")
        found.append(own := np.array([scored(row, count) for row in rows], float).T)
        columns = ("A sample's accuracy", "Samples with no answer", "The vote's accuracy")
        spent = tokens[method] * (count / VOTERS if count else 1)
        cells = {column: cell(values, 2) for column, values in zip(columns, own, strict=True)}
        table.append({"`--method`": f"`{method}`", **cells, "Tokens a question": f"{spent:,.0f}"})
    sample, _, vote = found[0] - found[1]
    trial.report(
        table,
        {"A sample's accuracy, over plain sampling": sample, "the vote's, at equal cost": vote},
    )


if __name__ == "__main__":
    main(Trial())
