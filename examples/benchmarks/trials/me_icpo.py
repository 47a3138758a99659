"""ME-ICPO: does a history of self-rewarded ideas make a model's solutions more accurate?

SmolLM2-360M-Instruct multiplies 24 pairs of numbers, of two digits and of one. That task was chosen
from three because a vote gained 19 points there over one sample, on other questions. The search has
one round of 4 candidates with 3 samples each, and 6 final samples. The baseline draws 24 plain
samples, which cost about as many tokens. Nothing is tuned. The effect is the paper's, the lead in a
sample's mean accuracy, paired by question. The lead of the final vote over the plain vote decides
the default.
"""

from random import Random

import numpy as np

from inputs import read
from trials.trial import Trial, cell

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
    "vote": ["--samples", 24],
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


def main(trial: Trial) -> None:
    pairs = Random(0).sample([(a, b) for a in range(12, 100) for b in range(3, 10)], 24)
    questions = trial.rows(
        "questions", ({"question": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in pairs)
    )
    found, table = {}, []
    for method, flags in ARMS.items():
        result = trial.tllm(
            f"{method}.jsonl", *SHARED, "--questions", questions, "--method", method, *flags
        )
        rows = read(trial.folder / f"{method}.jsonl")
        counts = np.array(
            [
                (r["votes"].get(r["expected"], 0), sum(r["votes"].values()), r["invalid"])
                for r in rows
            ]
        )
        right, valid, invalid = counts.T
        found[method] = np.array([right / (valid + invalid), [row["correct"] for row in rows]])
        table.append(
            {
                "`--method`": f"`{method}`",
                "A sample's accuracy": cell(found[method][0], 2),
                "Samples with no answer": cell(invalid / (valid + invalid), 2),
                "The vote's accuracy": cell(found[method][1], 2),
                "Tokens a question": f"{result['metrics']['tokens'] / len(rows):,.0f}",
            }
        )
    sample, vote = found["me-icpo"] - found["vote"]
    trial.report(
        table,
        {"A sample's accuracy, over plain sampling": sample, "the vote's, at like cost": vote},
    )


if __name__ == "__main__":
    main(Trial())
