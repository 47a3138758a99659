"""Fills the docs' tables from docs/benchmarks/results/. `make reference` runs it.

A line such as <!-- results/steer.json --> stands above each table that it owns, and a trial's
design is quoted there from its script. A cell that starts with <!-- effects/NAME --> gets a trial's
effects.
"""

import ast
import json
import math
import re
import textwrap
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent
_TABLE = re.compile(r"^<!-- results/([\w-]+)\.json -->\n(?:(?:>.*\n)+\n)?(?:\|.*\n)*", re.MULTILINE)
_EFFECTS = re.compile(r"<!-- effects/([\w-]+) -->[^|]*")


def _result(name: str) -> Any:
    return json.loads((DOCS / f"benchmarks/results/{name}.json").read_text(encoding="utf-8"))


def _design(name: str) -> str:
    if not name.startswith("trial-"):
        return ""
    script = DOCS.parent / f"examples/benchmarks/trials/{name.removeprefix('trial-')}.py"
    text = ast.get_docstring(ast.parse(script.read_text(encoding="utf-8"))) or ""
    quoted = textwrap.indent(f"**Trial.** {text}", "> ", lambda _: True)
    return quoted.replace("> \n", ">\n") + "\n\n"


def _table(marked: re.Match[str]) -> str:
    rows = _result(marked[1])["rows"]
    lines = (
        [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
        if rows
        else []
    )
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"<!-- results/{marked[1]}.json -->\n{_design(marked[1])}{table}"


def effect(value: float, low: float, high: float) -> str:
    """To two figures of the interval's half-width. In bold if the interval is above zero."""
    digits = max(1 - math.floor(math.log10(high - value)), 2) if high - value > 1e-6 else 2
    shown = f"**{value:.{digits}f}**" if low > 0 else f"{value:.{digits}f}"
    text = f"{shown} ({low:.{digits}f} to {high:.{digits}f})" if high > low else shown
    return text.replace("-", "\N{MINUS SIGN}")


def _effects(marked: re.Match[str]) -> str:
    parts = (f"{name}: {effect(*found)}" for name, found in _result(marked[1])["effects"].items())
    return f"<!-- effects/{marked[1]} -->{'; '.join(parts)} "


def filled(page: Path) -> str:
    return _EFFECTS.sub(_effects, _TABLE.sub(_table, page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    for page in DOCS.glob("benchmarks/*.md"):
        page.write_text(filled(page), encoding="utf-8")
