"""Time and memory of `fingerprint weights`: ownership.descent_costs make|time FOLDER

The large models are random, with two layers of Llama-3-70B's shape and its embeddings. FOLDER also
holds gpt2's fine-tunes from `ownership.descent siblings`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tables import record

GPT2 = "openai-community/gpt2"
_WIDTH, _UNITS, _SHARED, _TOKENS = 8192, 28672, 1024, 128256
_SHAPES = {"q": (_WIDTH, _WIDTH), "k": (_SHARED, _WIDTH), "v": (_SHARED, _WIDTH)}
_SHAPES |= {"o": (_WIDTH, _WIDTH), "gate": (_UNITS, _WIDTH), "up": (_UNITS, _WIDTH)}
_SHAPES |= {"down": (_WIDTH, _UNITS)}


def make(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    shapes = {f"layers.{n}.{k}.weight": s for n in range(2) for k, s in _SHAPES.items()}
    shapes["embed.weight"] = (_TOKENS, _WIDTH)
    tensors = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    for name, kept, noise in (("other", 0, 0.02), ("base", 0, 0.02), ("tuned", 1, 0.001)):
        for part in (part for tensor in tensors.values() for part in tensor.split(1024)):
            part.copy_(kept * part + noise * torch.randn(part.shape))
        (place := folder / f"large-{name}").mkdir(parents=True, exist_ok=True)
        (place / "config.json").write_text("{}")
        save_file(tensors, place / "model.safetensors")


def _row(name: str, mine: object, suspect: object, *flags: object) -> dict[str, str]:
    line = ["fingerprint", "weights", "--quiet", "--model", mine, "--suspect", suspect, *flags]
    started = time.perf_counter()
    command = [sys.executable, "-m", "tllm.cli", *map(str, line)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        verdict = json.load(run.stdout)["metrics"]["verdict"]
        peak = os.wait4(run.pid, 0)[2].ru_maxrss / 2**20
    costs = {"Seconds": f"{time.perf_counter() - started:.0f}", "GiB": f"{peak:.1f}"}
    return {"Models": name, "Verdict": f"`{verdict}`"} | costs


def measure(folder: Path) -> None:
    mine, further = folder / "tune-0-0-1", folder / "tune-2-3-1"
    base, tuned, other = (folder / f"large-{name}" for name in ("base", "tuned", "other"))
    rows = [
        _row("gpt2 and a fine-tune", GPT2, mine),
        _row("gpt2 and pythia-160m", GPT2, "EleutherAI/pythia-160m"),
        _row("Two fine-tunes of gpt2, with `--base`", mine, further, "--base", GPT2),
        _row("Two layers of a 70B model, and unrelated ones", base, other),
        _row("The same, tuned, with `--base`", tuned, tuned, "--base", base),
    ]
    record("descent-costs", "descent", rows)


if __name__ == "__main__":
    {"make": make, "time": measure}[sys.argv[1]](Path(sys.argv[2]))
