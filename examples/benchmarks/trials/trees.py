"""Trajectory trees: do pairs that branch from a shared history teach more than unstructured ones?

The game is TextWorldExpress's `twc`, with one room, one thing to put away and six steps. The weak
agent is distilgpt2, tuned on 20 solutions, and it plays 60 other tasks six times each. It then
learns from those episodes with `tree-dpo` or with `dpo`, for 40 steps of 4 pairs at the default
rate, or with the default `mcts`, for 40 steps of 8 paths. Nothing is tuned. The effect is the lead
of `tree-dpo` over `dpo` in reward, paired over 120 unseen tasks.
"""

import numpy as np

from inputs import read
from trials.trial import SMALL, Trial, cell

GAME = [
    "--env",
    "textworld:twc?numLocations=1&numItemsToPutAway=1&includeDoors=0",
    "--max-steps",
    6,
]
BATCHES = {"tree-dpo": 4, "dpo": 4, "mcts": 8}


def main(trial: Trial) -> None:
    at = trial.folder

    def play(name: str, *flags: object) -> np.ndarray:
        trial.tllm(f"{name}.jsonl", "align", "agent", "play", *GAME, "--dtype", "bfloat16", *flags)
        return np.array([episode["reward"] for episode in read(at / f"{name}.jsonl")])

    def teach(name: str, model: object, episodes: str, *flags: object) -> np.ndarray:
        trial.tllm(name, "align", "agent", "--model", model, "--episodes", at / episodes, *flags)
        return play(f"{name}-test", "--model", at / name, "--seeds", "5000:5120")

    play("solutions", "--policy", "solution", "--seeds", "500:520")
    rewards = {"weak": teach("weak", SMALL, "solutions.jsonl", "--method", "all")}
    play("explored", "--model", at / "weak", "--seeds", 60, "--samples", 6, "--temperature", 1)
    for method, size in BATCHES.items():
        flags = ["--method", method, "--steps", 40, "--batch-size", size]
        rewards[method] = teach(method, at / "weak", "explored.jsonl", *flags)
    rows = [
        {
            "Agent": f"`{name}`" if name in BATCHES else "Weak",
            "Reward": cell(found),
            "Solved": cell(found == 1, 2),
        }
        for name, found in rewards.items()
    ]
    leads = {
        "Reward of `tree-dpo`, over `dpo`": rewards["tree-dpo"] - rewards["dpo"],
        "of `mcts`, over the weak agent": rewards["mcts"] - rewards["weak"],
    }
    trial.report(rows, leads)


if __name__ == "__main__":
    main(Trial())
