"""Innocent models that a fingerprint could accuse: ownership.innocents DATA KIND FOLDER

FOLDER holds the population of `ownership.population`. Its unknown runs are the innocents.
"""

import copy
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from ownership.population import KNOWN, TASKS, WIDTHS, Task, train
from tllm.ops.fingerprint import RunOptions, Suspect, create, verify

_SUSPECTS = 20
_SHARES = (0, 0.05, 0.25, 0.5)


def _verdicts(name: str, key: Path, **suspects: list[Path]) -> None:
    for access in ("scores", "answers"):
        found = {
            kind: Counter(
                verify(key, Suspect(model=m), access=access).metrics["verdict"] for m in models
            )
            for kind, models in suspects.items()
        }
        print(json.dumps({"calibration": name, "access": access} | found), flush=True)


def _made(task: Task, place: Path, seed: int, steps: int, start: Any = None) -> Path:
    if not place.exists():
        torch.manual_seed(seed)
        net = copy.deepcopy(start) if start else task.new(WIDTHS[seed % 3])
        task.save(train(task, net, steps, lr=2e-3 if start else 5e-3, thief=bool(start)), place)
    return place


def unlike(task: Task, folder: Path) -> None:
    """Calibration models that had less training than the owner's and the innocents."""
    innocents, known = (sorted((folder / part).iterdir()) for part in ("unknown", "known"))
    suspects = {"innocents": innocents[:_SUSPECTS], "copies": sorted(folder.glob("copies/*-[12]"))}
    sets = {"alike": known}
    for share in _SHARES:
        steps, name = int(share * task.steps), f"{share:.0%} of the steps"
        sets[name] = [
            _made(task, folder / f"brief/{steps}-{n}", 100 + n, steps) for n in range(KNOWN)
        ]
    sets["4 alike, and 20 at 5%"] = known[:4] + sets["5% of the steps"][4:]
    for name, models in sets.items():
        create(key := folder / "unlike.key", models, model=folder / "protected", force=True)
        _verdicts(name, key, **suspects)


def siblings(task: Task, folder: Path) -> None:
    """The owner and others all tune one public model, on the same data in their own orders."""
    base = folder / "unknown/00"
    start = type(task.new(WIDTHS[0])).from_pretrained(base)
    mine, *tunes = (_made(task, folder / f"tunes/{n}", 200 + n, 60, start) for n in range(35))
    own = type(start).from_pretrained(mine)
    suspects = {
        "base": [base],
        "siblings": tunes[KNOWN:],
        "strangers": sorted((folder / "unknown").iterdir())[1:11],
        "copies": [mine, *(_made(task, folder / f"again/{n}", 300, n, own) for n in (2, 5, 10))],
    }
    for name, models in {"strangers": [folder / "known"], "siblings": tunes[:KNOWN]}.items():
        options = RunOptions(base=str(base))
        create(key := folder / "tuned.key", models, model=mine, options=options, force=True)
        _verdicts(name, key, **suspects)


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    for job in (unlike, siblings):
        job(TASKS[sys.argv[2]](Path(sys.argv[1])), Path(sys.argv[3]))
