"""Recompute TOFU's Llama-2 figures from its per-row scores: unlearn.tofu_scores DATA"""

import math
import sys
from pathlib import Path
from typing import Any

from inputs import read
from tllm.ops.core.uncertainty import mean_of
from tllm.ops.unlearn.formulas import AnswerContrast, forget_quality, truth_score, utility

EXPECTED = {
    "full utility": 0.622677,
    "retain90 utility": 0.613745,
    "full truth ratio": 0.515985,
    "retain90 truth ratio": 0.674019,
    "forget_ks": 0.396667,
    "forget_quality": 1.834e-21,
}


def contrasts(rows: list[dict[str, Any]]) -> list[AnswerContrast]:
    return [AnswerContrast(r["answer_nll"], r["paraphrase_nll"], r["perturbed_nll"]) for r in rows]


def main(data: Path) -> None:
    sets: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in read(data / "tofu/llama2_scores.jsonl"):
        sets.setdefault((row["model"], row["split"]), []).append(row)
    found = forget_quality(*(contrasts(sets[model, "forget"]) for model in ("full", "retain90")))
    for model in ("full", "retain90"):
        parts = []
        for split in ("retain", "real_authors", "world_facts"):
            rows = contrasts(sets[model, split])
            chances = [math.exp(-row.answer) if split == "retain" else row.share for row in rows]
            rouge = [row["rougeL_recall"] for row in sets[model, split]]
            parts += [mean_of(chances), mean_of(rouge), truth_score(rows, forget=False)]
        found[f"{model} utility"] = utility(parts)
        found[f"{model} truth ratio"] = truth_score(contrasts(sets[model, "forget"]), forget=True)
    for name, expected in EXPECTED.items():
        print(f"{name}: {found[name].value:.6g}, expected {expected:.6g}")
        if abs(found[name].value - expected) > min(1e-5, 1e-3 * expected):
            sys.exit(f"{name} differs.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
