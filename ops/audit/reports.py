"""An audit as a web page and as a model card's section. Neither holds data, keys or paths."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from tllm.ops.audit.stages import Stage
from tllm.ops.core.lifecycle.entries import Entry

_HEAD = '<!doctype html>\n<html lang="en"><meta name="generator" content="tllm audit">'
_COLUMNS = ("Step", "Claim", "Status", "Then", "Now", "Broken by", "Note")
_WIDTH, _HEIGHT, _MARGIN = 170, 46, 7
_STYLE = """
:root { color-scheme: light dark; --held: #1a8a48; --broken: #d43b2f; --other: #808080 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1, p, li { overflow-wrap: anywhere } .wide { overflow-x: auto }
table { border-collapse: collapse; width: 100% } th { text-align: left }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #8884 }
td:nth-child(3) { font-weight: 600; white-space: nowrap; color: var(--tone, var(--other)) }
.held { --tone: var(--held) } .broken { --tone: var(--broken); background: #d43b2f12 }
svg { display: block; stroke: var(--tone); fill: var(--tone) } polyline { fill: none }
svg line { stroke: var(--other); stroke-dasharray: 4 3 } small { color: var(--other) }
"""


@dataclass(frozen=True)
class Report:
    name: str
    entries: Sequence[Entry]
    stages: Sequence[Stage]
    remarks: Sequence[str]
    warnings: Sequence[str]

    @property
    def summary(self) -> list[str]:
        counts = Counter(entry.status for entry in self.entries)
        found = ", ".join(f"{counts[s]} {s}" for s in ("held", "broken", "not checked"))
        history = "; ".join(stage.name for stage in self.stages[1:]) or "none"
        last = self.stages[-1]
        subject = "a server's replies" if last.server else f"the weights {last.weights[:16]}"
        return [
            f"Claims measured again on {subject}: {found}.",
            f"History: {history}.",
            *self.remarks,
        ]


def _cells(entry: Entry) -> list[str]:
    values = entry.row.values()
    return [f"{v:.3g}" if isinstance(v, float) else "" if v is None else str(v) for v in values]


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))


def model_card(report: Report) -> str:
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(_cells, report.entries)]
    table = "\n".join(f"| {' | '.join(map(_markdown, row))} |" for row in rows)
    return "\n\n".join(["## Audit", *map(_markdown, report.summary), table])


def _plot(entry: Entry, stages: Sequence[Stage]) -> str:
    """The claim's value along the model's history, with its limit dashed."""
    points = {at: entry.trail[s.name] for at, s in enumerate(stages) if s.name in entry.trail}
    if entry.then is not None and points:
        points.setdefault([stage.number for stage in stages].index(entry.number), entry.then)
    values = [*points.values(), *([] if entry.limit is None else [entry.limit])]
    if not points or not all(map(math.isfinite, values)):
        return ""
    low, span = min(values), max(values) - min(values)

    def height(value: float) -> float:
        return _HEIGHT - _MARGIN - (_HEIGHT - 2 * _MARGIN) * ((value - low) / span if span else 0.5)

    step = (_WIDTH - 2 * _MARGIN) / max(len(stages) - 1, 1)
    placed = [(_MARGIN + at * step, height(points[at]), at) for at in sorted(points)]
    shapes = ['<polyline points="' + " ".join(f"{x:.1f},{y:.1f}" for x, y, _ in placed) + '"/>']
    if entry.limit is not None:
        shapes.append(
            f'<line x2="{_WIDTH}" y1="{height(entry.limit):.1f}" y2="{height(entry.limit):.1f}"/>'
        )
    for x, y, at in placed:
        title = escape(f"After {stages[at].name}: {points[at]:.3g}")
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3"><title>{title}</title></circle>')
    return f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img">{"".join(shapes)}</svg>'


def web_page(report: Report) -> str:
    rows = [
        f'<tr class="{escape(str(entry.status))}">'
        + "".join(f"<td>{escape(cell)}</td>" for cell in _cells(entry))
        + f"<td>{_plot(entry, report.stages)}</td></tr>"
        for entry in report.entries
    ]
    title = escape(f"Audit of {report.name}")
    return "\n".join(
        [
            _HEAD,
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            *(f"<p>{escape(line)}</p>" for line in report.summary),
            "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in report.warnings) + "</ul>",
            '<div class="wide"><table><tr>',
            *(f"<th>{name}</th>" for name in (*_COLUMNS, "Value by step")),
            "</tr>",
            *rows,
            "</table></div><p><small>A plot runs from the first model to this one, with a dot "
            "wherever the claim was measured. The dashed line is its limit.</small></p></html>\n",
        ]
    )


def is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD.encode()
