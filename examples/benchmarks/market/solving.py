"""The solver beside pygambit: market.solving DATA"""

import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

from inputs import write
from tllm.ops.market.game import Game
from tllm.ops.market.solving import solve


def random_game(chance: np.random.Generator, models: int, types: int, platforms: int) -> Game:
    scores, sizes = chance.integers(0, 20, (models, types)) / 20, chance.integers(1, 5, types)
    names = [list(map(str, range(count))) for count in (models, types)]
    return Game(*names, scores, sizes / sizes.sum(), platforms)


def by_gambit(game: Game) -> tuple[set[tuple[int, ...]], float, float]:
    """Its equilibria, and the seconds that it takes to build the game and to solve it."""
    import pygambit

    count, seats = len(game.models), game.platforms
    profiles = np.array(list(product(range(count), repeat=seats)))
    theirs = game.scores[profiles]
    wins = theirs == theirs.max(1, keepdims=True)
    payoffs = (wins / wins.sum(1, keepdims=True) * theirs) @ game.weights
    whole = np.rint(payoffs * 10**9).astype(int).astype(object)  # exact, so that ties are ties
    started = time.perf_counter()
    built = pygambit.StrategicGame.from_arrays(*whole.T.reshape(seats, *[count] * seats))
    ready = time.perf_counter()
    found = pygambit.nash.enumpure_solve(built).equilibria
    seconds = time.perf_counter() - ready
    picks = [[[share for _, share in e[p]].index(1) for p in built.players] for e in found]
    return {tuple(sorted(profile)) for profile in picks}, ready - started, seconds


def shell(rows: list[dict[str, str]], platforms: int, *flags: str) -> None:
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        write(Path(file.name), [{k: v for k, v in r.items() if k != "params_b"} for r in rows])
        command = [sys.executable, "-m", "tllm.cli", "simulate-market", "--scores", file.name]
        started = time.perf_counter()
        printed = subprocess.check_output([*command, "--platforms", str(platforms), *flags])
    seconds, result = time.perf_counter() - started, json.loads(printed)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    found = [result["details"]["exhaustive"], result["metrics"]]
    print(f"{len(rows)} models {flags}, {platforms} platforms: {seconds:.2f} s, {peak} MiB", *found)


def solving(data: Path) -> None:
    with (data / "llm-benchmark-scores/base_models.csv").open() as file:
        rows = list(csv.DictReader(file))
    for platforms in (2, 3, 4):
        shell([row for row in rows if 0 < float(row["params_b"] or 0) <= 8], platforms, "--top=10")
    shell(rows, 4)
    chance = np.random.default_rng(0)
    games = [
        random_game(chance, *chance.integers([2, 1, 2], [7, 6, 5]).tolist()) for _ in range(200)
    ]
    same = sum(set(solve(game).equilibria) == by_gambit(game)[0] for game in games)
    print(f"The same equilibria as pygambit in {same} of {len(games)} games")
    game, started = random_game(chance, 16, 8, 4), time.perf_counter()
    ours, seconds = set(solve(game).equilibria), time.perf_counter() - started
    theirs, building, solving = by_gambit(game)
    print(f"16 models, 4 platforms: tllm {seconds:.4f} s; same answer: {ours == theirs}")
    print(f"pygambit: {building:.2f} s to build and {solving:.2f} s to solve")


if __name__ == "__main__":
    solving(Path(sys.argv[1]))
