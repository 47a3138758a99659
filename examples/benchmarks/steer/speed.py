"""Time generation with and without profiles, by turns: steer.speed DATA PROFILE ..."""

import json
import sys
import time
from pathlib import Path
from statistics import median

from inputs import read
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.loading import load_model
from tllm.ops.core.options import DEFAULT_MODEL, RunOptions, Sampling
from tllm.ops.core.text.conversations import Turn
from tllm.ops.core.text.tokens import Encoder
from tllm.ops.steer.profiles import read_profile
from tllm.ops.steer.steering import Steering

PROMPTS, TURNS = 16, 5


def main(data: Path, profiles: list[Path]) -> None:
    checkpoint, started = open_checkpoint(DEFAULT_MODEL), time.perf_counter()
    read_profile(profiles[0]).check_model(checkpoint)
    identity_seconds = time.perf_counter() - started
    model = load_model(checkpoint, RunOptions())
    rows = read(data / "dolly-benign/instructions.jsonl")[:PROMPTS]
    prompts = [Encoder(model.tokenizer).chat([Turn("user", r["instruction"])])[0].ids for r in rows]
    arms = {"none": []} | {path.stem: read_profile(path).directions for path in profiles}
    times: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(TURNS):
        for name, directions in arms.items():
            steer, started = Steering(model, directions), time.perf_counter()
            list(generate(model, prompts, Sampling(64, stop_at_end=False), steer=steer))
            times[name].append(round(time.perf_counter() - started, 2))
    ratios = {n: median(a / b for a, b in zip(times[n], times["none"], strict=True)) for n in arms}
    print(json.dumps({"seconds": times, "ratios": ratios, "identity_seconds": identity_seconds}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(Path, sys.argv[2:])))
