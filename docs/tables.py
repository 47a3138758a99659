"""Fills the docs' tables from docs/benchmarks/results/. `make reference` runs it.

A line such as <!-- results/steer.json --> stands above each table that it owns.
"""

import json
import re
from pathlib import Path

DOCS = Path(__file__).parent
_TABLE = re.compile(r"^<!-- (results/[\w-]+\.json) -->\n(?:\|.*\n)*", re.MULTILINE)


def _table(marked: re.Match[str]) -> str:
    rows = json.loads((DOCS / "benchmarks" / marked[1]).read_text(encoding="utf-8"))["rows"]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return f"<!-- {marked[1]} -->\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def filled(page: Path) -> str:
    return _TABLE.sub(_table, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in DOCS.glob("benchmarks/*.md"):
        page.write_text(filled(page), encoding="utf-8")
