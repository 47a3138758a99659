"""Results as Markdown, and as the JSON files from which `make reference` fills the docs' tables."""

import json
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
_LIBRARIES = ("tllm", "torch", "transformers", "peft")


def markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def record(
    name: str, target: str, rows: list[dict[str, str]], seeds: Sequence[int] = (0,), **more: object
) -> None:
    """Replace the committed result of that name, which the Make target gave, and print it."""
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True)
    result = {
        "command": f"make -C examples/benchmarks {target}",
        "commit": commit.strip(),
        "seeds": list(seeds),
        "versions": {library: version(library) for library in _LIBRARIES},
        **more,
        "rows": rows,
    }
    path = ROOT / f"docs/benchmarks/results/{name}.json"
    path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print(markdown(rows) if rows else "")
