"""Record the ownership runs as tables: ownership.report TABLE FILE ..."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from inputs import Row, read
from tables import record

Table = Iterator[dict[str, str]]
_NAMES = {
    "shuffle_units": "units and heads shuffled",
    "rescale_units": "units and gains rescaled",
    "shuffle_stream": "residual stream shuffled",
    "prune": "30% pruned",
    "four_bits": "rounded to 4 bits",
}


def _upper(text: str) -> str:
    return text[0].upper() + text[1:]


def _verdict(row: Row) -> dict[str, str]:
    p_value = "" if row["p_value"] is None else f"{row['p_value']:.0e}".replace("1e+00", "1")
    return {"Verdict": f"`{row['verdict']}`", "p": p_value}


def copies(file: Path) -> Table:
    for row in read(file):
        name = {"Suspect": _upper(_NAMES.get(row["suspect"], row["suspect"]))}
        found = {
            "Similarity": f"{row['similarity']:.2f}",
            "Layers found": f"{row['layers_found']:.0%}",
        }
        yield name | _verdict(row) | found


def siblings(file: Path) -> Table:
    rows = read(file)
    for name in dict.fromkeys(row["suspect"] for row in rows):
        own = [row for row in rows if row["suspect"] == name]
        line = {"Suspect": _upper(name), "From mine": "Yes" if own[0]["derived"] else "No"}
        for row in own:
            share = f"{row['changes_carried']:.2f} ± {row['changes_carried_error']:.2f}"
            p_value = f", p = {row['p_value']:.0e}" if row["verdict"] == "detected" else ""
            line[f"Mine: {row['owner']}"] = f"`{row['verdict']}`{p_value} ({share})"
        yield line


def pairs(tiny: Path, real: Path) -> Table:
    runs, models = read(tiny), read(real)
    groups = {
        "Tiny GPT-2s, 800 steps": [row for row in runs if row["mine"].startswith("gpt2")],
        "Tiny Llamas, 2,400 steps": [row for row in runs if row["mine"].startswith("llama")],
        "Pretrained, unrelated": [row for row in models if not row["related"]],
        "Pretrained, related": [row for row in models if row["related"]],
    }
    for name, rows in groups.items():
        verdicts, likeness = ([row[key] for row in rows] for key in ("verdict", "similarity"))
        yield {
            "Pairs": name,
            "Count": str(len(rows)),
            "`detected`": str(verdicts.count("detected")),
            "`inconclusive`": str(verdicts.count("inconclusive")),
            "Smallest p": f"{min(row['p_value'] or 1 for row in rows):.1g}",
            "Similarity": f"{min(likeness):.2f} to {max(likeness):.2f}",
        }


def patterns(*files: Path) -> Table:
    for file in files:
        found = json.loads(file.read_text())["metrics"]
        rates = {"Triggered": "hit_rate", "Decoys": "decoy_rate", "No trigger": "untriggered_rate"}
        line = {"`--pattern`": f"`{file.stem}`"} | _verdict(found)
        yield line | {title: f"{found[name]:.2f}" for title, name in rates.items()}


def _accused(counts: dict[str, int]) -> str:
    total = sum(counts.values())
    return (
        "No verdict"
        if counts.get("inconclusive") == total
        else f"{counts.get('detected', 0)} of {total}"
    )


def _by_access(files: tuple[Path, ...], kinds: tuple[str, ...]) -> Table:
    for file in files:
        rows = [row for row in read(file) if kinds[0] in row]
        for both in zip(rows[::2], rows[1::2], strict=True):
            line = {"Population": _upper(file.stem), "Other models": _upper(both[0]["calibration"])}
            cells = (dict.fromkeys(_accused(row[kind]) for row in both) for kind in kinds)
            yield line | {_upper(k): ", ".join(cell) for k, cell in zip(kinds, cells, strict=True)}


def unlike(*files: Path) -> Table:
    return _by_access(files, ("innocents", "copies"))


def tuned(*files: Path) -> Table:
    return _by_access(files, ("base", "siblings", "strangers", "copies"))


TABLES: dict[str, tuple[str, Callable[..., Any]]] = {
    **{f"descent-{make.__name__}": ("descent", make) for make in (copies, siblings, pairs)},
    **{f"fingerprint-{make.__name__}": ("fingerprint", make) for make in (unlike, tuned)},
    "watermark-patterns": ("patterns", patterns),
}

if __name__ == "__main__":
    target, make = TABLES[sys.argv[1]]
    record(sys.argv[1], target, list(make(*map(Path, sys.argv[2:]))))
