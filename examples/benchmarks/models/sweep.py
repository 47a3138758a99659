"""Try every model type that transformers knows, as a tiny random model, and tabulate support.

python -m models.sweep run FILE [TYPE ...]   adds a JSON line for each type that FILE lacks
python -m models.sweep table FILE
"""

import gc
import json
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from model_trials import COMMANDS, Trial, check_generation, check_logits, save_tiny, whole_stock
from safetensors.torch import save_file
from transformers.models.auto import modeling_auto

from every_command import Inputs
from support import load, make_tokenizer, tllm
from tables import markdown

CAUSAL = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Well-known multimodal types that transformers does not list as causal.
MULTIMODAL = [
    *("aya_vision", "idefics3", "internvl", "lfm2_vl", "llava", "mistral3", "mistral4"),
    *("paligemma", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm"),
]


def _make(kind: str, folder: Path) -> bool:
    """Where no tiny model can be made, tllm is shown the default config and a stray tensor."""
    try:
        save_tiny(folder, kind)
    except Exception:
        folder.mkdir(exist_ok=True)
        try:
            transformers.AutoConfig.for_model(kind).save_pretrained(folder)
        except Exception:
            (folder / "config.json").write_text(json.dumps({"model_type": kind}))
        save_file({"stray": torch.zeros(1)}, folder / "model.safetensors")
        make_tokenizer().save_pretrained(folder)
        return False
    return True


def try_type(kind: str, root: Path, shared: Inputs) -> dict[str, Any]:
    built = _make(kind, base := root / "base")
    first = tllm("chat", "--model", base, "--prompt", "Hi", "--max-new-tokens", 1)
    if first.status:
        cause = first.stderr.strip().splitlines()[-1].rpartition(f"{base}")[2]
        return {"type": kind, "built": built, "status": first.status, "refusal": cause}
    model, net, trial = load(base), whole_stock(base), Trial(root, base, shared)
    checks: dict[str, Callable[[], object]] = {
        "logits": partial(check_logits, model, net),
        "replies": partial(check_generation, model, net),
        "tuning": trial.check_tuning,
        **{name: partial(trial.run, line, name) for name, line in COMMANDS.items()},
        "edit": trial.check_edit,
    }
    failures = {}
    for name, check in checks.items():
        try:
            check()
        except Exception as error:
            failures[name] = " ".join(str(error).split())[:300] or repr(error)
    paths = {"packed": model.traits.most_packed > 0, "reader": model.traits.reader}
    return {"type": kind, "built": True, "status": 0, "failures": failures} | paths


def run(file: Path, kinds: list[str]) -> None:
    done = {row["type"] for row in _rows(file)}
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ |= {"TLLM_CACHE": f"{root}/cache", "TLLM_STATE": f"{root}/state"}
        shared = Inputs(root)
        for kind in (kind for kind in kinds if kind not in done):
            gc.collect()
            gc.freeze()  # or each command's own collection would search all that is imported
            with tempfile.TemporaryDirectory() as own:
                row = try_type(kind, Path(own).resolve(), shared)
            with file.open("a") as results:
                print(json.dumps(row), file=results)


def _rows(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def _works(row: dict[str, Any]) -> bool:
    assert row["status"] in {0, 2}, f"{row['type']} was neither taken nor refused"
    return row["status"] == 0 and not row["failures"].keys() - {"edit"}


def _said(row: dict[str, Any]) -> str:
    if row["status"]:
        return str(row["refusal"]).partition(": ")[2]
    return " ".join(f"Only `{name}`: {said}" for name, said in row["failures"].items())


def table(file: Path) -> str:
    rows = sorted(_rows(file), key=lambda row: row["type"])
    groups: dict[tuple[str, str, str], list[str]] = {}
    for row in filter(_works, rows):
        said = row["failures"].get("edit")
        edit = "holds" if not said else "misses" if "efficacy is" in said else "refused"
        key = ("packed" if row["packed"] else "stock", row["reader"], edit)
        groups.setdefault(key, []).append(f"`{row['type']}`" + "†" * (row["type"] not in CAUSAL))
    working = [
        {"Passes": passes, "Generation": reader, "`edit`": edit, "Types": ", ".join(kinds)}
        for (passes, reader, edit), kinds in sorted(groups.items(), key=lambda x: -len(x[1]))
    ]
    others = [
        {
            "Type": f"`{row['type']}`" + "†" * (row["type"] not in CAUSAL),
            "Tried on": "a tiny model" if row["built"] else "its config alone",
            "What tllm says": _said(row),
        }
        for row in rows
        if not _works(row)
    ]
    causal = [row for row in rows if row["type"] in CAUSAL]
    edited = sum(_works(row) and not row["failures"] for row in causal)
    headline = (
        f"{sum(map(_works, causal))} of the {len(causal)} causal types of transformers "
        f"{transformers.__version__} work, and an edit holds in {edited} of those."
    )
    return "\n".join([headline, "", markdown(working), markdown(others) if others else ""])


if __name__ == "__main__":
    action, results, *chosen = sys.argv[1:]
    if action == "run":
        run(Path(results), chosen or CAUSAL + MULTIMODAL)
    else:
        print(table(Path(results)), end="")
